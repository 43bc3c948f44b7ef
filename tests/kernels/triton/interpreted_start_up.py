"""The start-up check, with the interpreter as the GPU. `test_interpreter.py` runs this file."""

import pytest
import torch

from samebit.kernels.reference.tensor_cores import TENSOR_CORES
from samebit.kernels.triton import backend
from samebit.kernels.triton.interpreter import Interpreter
from samebit.kernels.triton.start_up import StartUpCheck
from samebit.workers import worker
from tests.checkpoints import DECODERS, ENCODERS, TOWERS
from tests.engines import start

LIMITS = dict(max_num_batched_tokens=2, max_num_seqs=2, max_model_len=16, dtype="bfloat16")


class Device(Interpreter):
    """After each launch of the kernel named `flawed`, `spoil` gets its output."""

    def __init__(self, identity=None, flawed=None, spoil=None):
        super().__init__()
        self.identity, self._flawed, self._spoil, self.launched = identity, flawed, spoil, set()

    def launch(self, kernel, grid, args, options):
        super().launch(kernel, grid, args, options)
        self.launched.add(kernel.__name__)
        if kernel.__name__ == self._flawed:
            self._spoil(args[0])


@pytest.fixture
def fingerprint_on(tiny, monkeypatch, tmp_path):
    def run(device, folder=None, **args):
        with monkeypatch.context() as patch:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path))
            patch.setattr(worker, "resolve_device", lambda _: "cuda")
            patch.setattr(backend, "Gpu", lambda _: device)
            folder = folder or tiny("llama", num_hidden_layers=1)
            with start(folder, num_gpu_blocks_override=8, **LIMITS | args) as llm:
                return llm.fingerprint

    return run


def test_a_pass_gives_the_familys_fingerprint_and_is_remembered_for_that_gpu(
    fingerprint_on, tiny, caplog
):
    with start(tiny("llama", num_hidden_layers=1), device="interpreter", **LIMITS) as llm:
        defined = llm.fingerprint
    first, again = Device("GPU 1"), Device("GPU 1")
    assert fingerprint_on(first) == fingerprint_on(again) == defined and not caplog.text
    assert "_race" in first.launched - again.launched, "only the first start tries a draw"
    again.capture = lambda body: lambda: None  # its graphs now do nothing
    with pytest.raises(RuntimeError, match="linear gives wrong values"):
        fingerprint_on(again)

    other = Device("GPU 2")
    other.cores = TENSOR_CORES["ampere"]
    assert fingerprint_on(other) != defined
    assert "linear" in caplog.text and "a CPU cannot verify them" in caplog.text


def _flip_a_last_bit_of_row_0(out):
    if out.dtype == torch.float32:
        out.view(torch.int32)[0] ^= 1


def test_a_device_with_a_wrong_op_is_refused_by_the_ops_name(fingerprint_on):
    with pytest.raises(RuntimeError, match=r'norm gives wrong values\. Use device="cpu"'):
        fingerprint_on(Device(None, "_norm", lambda out: out.mul_(1.1)))


def test_a_device_whose_last_bit_follows_the_batch_is_refused(fingerprint_on):
    with pytest.raises(RuntimeError, match="embed gives a row other bits in another batch"):
        fingerprint_on(Device(None, "_embed", _flip_a_last_bit_of_row_0), max_num_batched_tokens=4)


@pytest.mark.slow
def test_the_int8_cache_is_checked_too(fingerprint_on, tiny, caplog):
    args = dict(folder=tiny("gpt2", n_layer=1), kv_cache_dtype="int8", max_num_batched_tokens=1)
    with pytest.raises(RuntimeError, match="attention gives wrong values"):
        fingerprint_on(Device(None, "_store_codes", torch.Tensor.zero_), **args)
    fingerprint_on(Device(), **args)
    assert "cannot verify" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS | ENCODERS)
def test_every_family_passes(fingerprint_on, tiny, family, caplog):
    limits = dict(max_num_batched_tokens=16) if family in ENCODERS else dict(enable_lora=True)
    fingerprint_on(Device(), tiny(family), **limits)
    assert "cannot verify" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", TOWERS)
def test_a_tower_is_loaded_and_checked_at_once(fingerprint_on, tiny, family, caplog, monkeypatch):
    check_noted, ops = StartUpCheck.check_noted, set()

    def watched(self, backend, notes):
        calls = [call for each in notes.calls.values() for call in each.values()]
        ops.update(call.arguments["norm"].kind if call.op == "norm" else call.op for call in calls)
        check_noted(self, backend, notes)

    monkeypatch.setattr(StartUpCheck, "check_noted", watched)
    fingerprint_on(Device(), tiny(family))
    own = "layer" if family == "gemma4_unified" else "encoder_attention"  # the text has neither
    assert own in ops and "cannot verify" not in caplog.text
