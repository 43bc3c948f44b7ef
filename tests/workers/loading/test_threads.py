"""Loading on several threads, whether they write for themselves or hand their pieces over."""

import threading
from functools import partial

import pytest

from samebit.kernels.cpu.backend import CpuBackend
from samebit.workers.loading import tensors
from samebit.workers.loading.threads import write_on_caller, write_on_readers
from tests.workers.loading.files import SIZES, prompt_logits, start_bare


@pytest.mark.parametrize("args", [dict(dtype="bfloat16"), dict(quantization="q4_0")], ids=str)
def test_threads_that_share_a_matrix_load_what_one_writer_does(tiny, monkeypatch, args):
    def load():
        with start_bare(tiny("llama", **SIZES), num_threads=4, **args) as llm:
            return llm.fingerprint, prompt_logits(llm).tobytes()

    monkeypatch.setattr(tensors, "_PIECE_ELEMENTS", 1)
    monkeypatch.setattr(tensors, "_PIECE_ALIGNMENT", 3)  # so that pieces share cache lines
    at_once = load()
    monkeypatch.setattr(CpuBackend, "write_matrix_alone", None)
    assert at_once == load()


def test_a_backend_that_takes_one_thread_is_written_on_the_callers():
    writers = []

    def write(tensor, piece):
        writers.append((tensor, piece, threading.current_thread()))

    write_on_caller((iter([partial(write, t, p) for p in range(3)]) for t in range(9)), 2)
    caller = threading.current_thread()
    assert sorted(writers) == [(t, p, caller) for t in range(9) for p in range(3)]


@pytest.mark.parametrize("run", [write_on_readers, write_on_caller])
def test_a_failed_read_is_raised_and_leaves_no_thread(run):
    def load(number):
        if number == 5:
            raise OSError("the file changed")
        yield lambda: None

    with pytest.raises(OSError, match="the file changed"):
        run(map(load, range(9)), 2)
    assert not [t for t in threading.enumerate() if t.name.startswith("samebit-read")]
