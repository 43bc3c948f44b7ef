"""One core behind a Replica, with no client and so no restart."""

import os
import shutil
import signal
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from samebit.engine_core.protocol import (
    Add,
    Choice,
    CoreConfig,
    CoreRequest,
    Failed,
    GetStats,
    Ready,
)
from samebit.frontend.core_client.replica import CoreLost, Replica
from samebit.workers.protocol import WorkerConfig
from tests.checkpoints import edited
from tests.processes import has_ended, ranks
from tests.workers.driver import EVERYTHING

BOTH_MODES = pytest.mark.parametrize("multiprocess", [True, False], ids=["process", "thread"])
REQUEST = Add([CoreRequest(choices=[Choice(1)], prompt_token_ids=[5, 6, 7], max_tokens=1)])


def connect(model, size=1, *, multiprocess=True, **core):
    worker = WorkerConfig(model=model, tensor_parallel_size=size, num_threads=1, num_blocks=64)
    return closing(Replica(CoreConfig(worker=worker, **core), multiprocess=multiprocess))


def ready(replica):
    message = replica.receive()
    assert isinstance(message, Ready), message
    return replica


@BOTH_MODES
def test_no_message_is_dropped_however_many_wait(tiny, multiprocess):
    with connect(tiny(), multiprocess=multiprocess) as replica:
        for call_id in range(5000):  # ZMQ's default would hold 1,000
            replica.send(GetStats(call_id))
        ready(replica)
        assert [replica.receive().call_id for _ in range(5000)] == list(range(5000))


@BOTH_MODES
def test_wake_and_close_free_the_reader(tiny, multiprocess):
    with connect(tiny(), multiprocess=multiprocess) as replica, ThreadPoolExecutor(1) as pool:
        ready(replica).wake()
        assert replica.receive() is None
        reading = pool.submit(replica.receive)
        time.sleep(0.05)
        assert not reading.done()
        replica.close()
        assert reading.result(timeout=30) is None
        replica.send(GetStats(1))
        assert replica.receive() is None


@pytest.mark.parametrize(("multiprocess", "size"), [(True, 1), (False, 1), (False, 3)])
def test_a_cut_off_checkpoint_is_bad_input(tiny, tmp_path, multiprocess, size):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    os.truncate(folder / "model.safetensors", 5000)
    with connect(str(folder), size, multiprocess=multiprocess) as replica:
        failed = replica.receive()
    assert failed.bad_input
    assert "model.safetensors" in failed.cause


@pytest.mark.parametrize("size", [1, 2])
def test_a_bug_at_start_up_is_no_bad_input_and_keeps_its_traceback(tiny, monkeypatch, caplog, size):
    monkeypatch.setattr("samebit.workers.worker.Worker.__init__", lambda *args: int("a bug"))
    with connect(tiny(), size, multiprocess=False) as replica:
        failed = replica.receive()
    assert not failed.bad_input
    assert "ValueError" in failed.cause and 'int("a bug")' in caplog.text


@pytest.mark.parametrize("suffix", ["", "x" * 120, " é", ":"], ids=["plain", "long", "é", "colon"])
def test_sockets_lie_in_a_private_folder_that_close_removes(tiny, monkeypatch, suffix):
    model = tiny()
    with tempfile.TemporaryDirectory(suffix=suffix) as temp:
        monkeypatch.setattr(tempfile, "tempdir", temp)
        with connect(model) as replica:
            core = psutil.Process(ready(replica).pid)
            assert core.net_connections("inet") == []
            (folder,) = (Path(word).parent for word in core.cmdline() if ".settings" in word)
            assert sum(path.is_socket() for path in folder.iterdir()) == 2
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert not folder.exists()
        assert os.listdir(temp) == []


def test_a_cpu_core_imports_neither_torch_nor_transformers(tiny, monkeypatch, capfd):
    model = tiny()
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with connect(model) as replica:
        ready(replica).send(Add([replace(*REQUEST.requests, outputs=EVERYTHING)]))
        assert replica.receive().updates[0].finish_reason == "length"
    modules = {line.rpartition("|")[2].strip() for line in capfd.readouterr().err.splitlines()}
    assert "samebit.workers.worker" in modules
    assert not modules & {"torch", "transformers", "triton", "samebit.frontend"}


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL.*out of memory"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "killed by SIGTERM"),
        ("os._exit(7)", "exited with code 7"),
        ("bytearray(2**62)", "failed: out of memory"),
        ("{}['lost key']", "failed: KeyError: 'lost key'"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "stalled.* 0.5 seconds"),
        ("time.sleep(9999)", "a step stalled: it did no work for 0.5 seconds"),
        pytest.param("any(0 for _ in iter(int, 1))", "stalled: it spun", marks=pytest.mark.slow),
    ],
)
def test_a_lost_core_is_reported_with_its_cause_and_reaped(tiny, in_children, action, cause):
    in_children(f"before('submit')(lambda step: {action})")
    with connect(tiny(), stall_timeout=0.5) as replica:
        ready(replica).send(REQUEST)
        for _ in range(2):
            with pytest.raises(CoreLost, match=cause):
                replica.receive()
            replica.send(GetStats(1))
    assert not psutil.pid_exists(replica.pid)


def test_a_core_that_cannot_import_says_what_is_missing(tiny, in_children):
    in_children("sys.modules['zmq'] = None")
    with connect(tiny()) as replica, pytest.raises(CoreLost, match=r"code 1: ModuleNot.*zmq"):
        replica.receive()


@pytest.mark.parametrize(
    "work",
    [
        "pass",
        "sum(range(60_000_000))",  # holds the interpreter's lock, so no heartbeat gets out
    ],
)
def test_a_long_step_is_not_a_stall(tiny, in_children, work):
    in_children(f"""
        @before('submit')
        def work(step):
            end = time.monotonic() + 1
            while time.monotonic() < end:
                {work}
    """)
    with connect(tiny(), stall_timeout=0.2) as replica:
        ready(replica).send(REQUEST)
        assert replica.receive().updates[0].finish_reason == "length"


@pytest.mark.slow
def test_a_real_prefill_far_longer_than_the_timeout_is_not_a_stall(tiny, tmp_path):
    sizes = dict(hidden_size=768, intermediate_size=4096, num_hidden_layers=12)
    worker = WorkerConfig(
        model=edited(tiny(), tmp_path / "large", **sizes),
        load_format="dummy",
        num_threads=1,
        max_num_batched_tokens=1000,
    )
    request = CoreRequest(choices=[Choice(1)], prompt_token_ids=[5] * 1000, max_tokens=1)
    with closing(
        Replica(CoreConfig(worker=worker, stall_timeout=0.2), multiprocess=True)
    ) as replica:
        ready(replica).send(Add([request]))
        assert replica.receive().updates[0].finish_reason == "length"


@pytest.mark.slow
def test_a_rank_that_hangs_in_a_step_is_a_stall_and_one_that_is_slow_is_not(tiny, in_children):
    in_children("""
        @before('submit')
        def work(step):
            end = time.monotonic() + 2
            while 'rank-1' in ' '.join(sys.orig_argv) and time.monotonic() < end:
                step.step_id and time.sleep(9999)
    """)
    with connect(tiny(), 2, stall_timeout=1) as replica:
        ready(replica).send(REQUEST)
        assert replica.receive().updates[0].finish_reason == "length"
        replica.send(REQUEST)
        with pytest.raises(CoreLost, match="a step stalled"):
            replica.receive()


def test_close_does_not_wait_for_a_step(tiny, in_children, tmp_path):
    in_children(f"before('submit')(lambda step: os.mkdir('{tmp_path}/began') or time.sleep(9999))")
    with connect(tiny()) as replica:
        ready(replica).send(REQUEST)
        while not (tmp_path / "began").exists():
            time.sleep(0.01)
    assert not psutil.pid_exists(replica.pid)


def test_a_stopped_rank_is_noticed_while_idle(tiny, own_processes):
    with connect(tiny(), 2, stall_timeout=1) as replica:
        ready(replica)
        processes = own_processes(ranks)
        processes[0].send_signal(signal.SIGSTOP)
        with pytest.raises(CoreLost, match=r"rank \d stalled"):
            replica.receive()
    assert len(processes) == 2
    assert all(map(has_ended, processes))


def test_a_rank_that_dies_while_starting_is_named(tiny, in_children):
    # Rank 0 is left waiting for it at the rendezvous.
    in_children("'rank-1' in ' '.join(sys.orig_argv) and os._exit(3)")
    with connect(tiny(), 2) as replica:
        assert replica.receive() == Failed("rank 1 exited with code 3")


def test_fewer_gpus_than_ranks_is_refused(tiny, in_children):
    in_children("""
        from samebit.workers import device
        device.resolve_device = lambda name: "cuda"
        device.count_gpus = lambda: 1
    """)
    with connect(tiny(), 2) as replica:
        failed = replica.receive()
    assert failed.bad_input
    assert "tensor_parallel_size is 2 but this machine shows 1 GPU" in failed.cause


def test_a_failing_thread_rank_frees_the_others(tiny, monkeypatch):
    from samebit.workers.worker import Worker

    def fail_on_one(self, step):
        if threading.current_thread().name.endswith("rank-1"):
            raise OSError("no more")
        submit(self, step)

    submit = Worker.submit
    with connect(tiny(), 3, multiprocess=False) as replica:
        ready(replica)
        monkeypatch.setattr(Worker, "submit", fail_on_one)
        replica.send(REQUEST)
        with pytest.raises(CoreLost, match="rank 1 failed: OSError: no more"):
            replica.receive()


def test_ray_without_its_extra_is_refused(tiny, in_children):
    in_children("sys.modules['ray'] = None")
    with connect(tiny(), 2, executor="ray") as replica:
        failed = replica.receive()
    assert failed.bad_input
    assert "samebit[ray]" in failed.cause


def test_ray_without_multiprocessing_is_refused(tiny):
    with connect(tiny(), 2, executor="ray", multiprocess=False) as replica:
        failed = replica.receive()
    assert failed.bad_input
    assert "ENGINE_MULTIPROCESSING=0" in failed.cause
