"""`quantization=`, and what `update_weights` does on quantized engines."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from samebit.workers.protocol import CheckpointError
from tests.workers.loading.files import (
    SIZES,
    logits_of,
    prompt_logits,
    relative_error,
    start_bare,
    write_gguf,
)
from tests.workers.loading.packing import awq, quantize


@pytest.fixture(scope="module")
def source(tiny):
    return tiny("llama", **SIZES)


def weights_of(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_the_bits_are_those_of_a_file_that_the_gguf_package_quantized(source, tmp_path, kind):
    file = write_gguf(source, tmp_path / "a.gguf", kind.upper())
    expected = logits_of(file, dtype="float32")
    assert logits_of(source, quantization=kind).tobytes() == expected.tobytes()


def test_each_kind_has_its_own_fingerprint_and_size(source):
    facts = []
    for kind in (None, "q8_0", "q4_0"):
        with start_bare(source, quantization=kind) as llm:
            facts.append((llm.fingerprint, sum(llm.stats().weight_bytes)))
    fingerprints, sizes = zip(*facts, strict=True)
    assert len(set(fingerprints)) == 3
    assert np.array(sizes[1:]) / sizes[0] == pytest.approx([34 / 128, 18 / 128], abs=0.02)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("gpt2", dict(n_embd=96)), ("llama", dict(hidden_size=96))],
    ids=["transposed", "one-width-that-32-does-not-divide"],
)
def test_other_layouts_stay_close_to_their_floats(tiny, family, sizes):
    model = tiny(family, **sizes)
    error = relative_error(logits_of(model, quantization="q8_0"), logits_of(model))
    assert 1e-4 < error < 0.06


def test_an_update_gives_the_engine_that_the_new_weights_would(tiny, source):
    other = tiny("llama", **SIZES, seed=1)
    with (
        start_bare(source, quantization="q4_0") as llm,
        start_bare(other, quantization="q4_0") as fresh,
    ):
        broken = weights_of(other)
        broken["lm_head.weight"][-1, -1] = np.nan
        before = prompt_logits(llm)
        with pytest.raises(ValueError, match=r"lm_head\.weight holds NaN"):
            llm.update_weights(broken)
        assert prompt_logits(llm).tobytes() == before.tobytes()

        llm.update_weights(weights_of(other))
        assert llm.fingerprint == fresh.fingerprint
        assert prompt_logits(llm).tobytes() == prompt_logits(fresh).tobytes()


def test_a_quantized_checkpoint_refuses_an_update_and_another_quantization(source, tmp_path):
    models = {
        "gguf": write_gguf(source, tmp_path / "a.gguf", "Q8_0"),
        "awq": quantize(source, tmp_path, awq(64))[0],
    }
    for method, model in models.items():
        with start_bare(model) as llm:
            with pytest.raises(ValueError, match=rf"update_weights .* quantized \({method}\)"):
                llm.update_weights(weights_of(source))
            assert np.isfinite(prompt_logits(llm)).all()
        for asked in ("q4_0", "gptq"):
            with pytest.raises(CheckpointError, match=rf"'{asked}'.* quantized \({method}\)"):
                start_bare(model, quantization=asked)
    with pytest.raises(CheckpointError, match=r"'fp8'.* not quantized.* 'q8_0'"):
        start_bare(source, quantization="fp8")


def test_no_whole_matrix_is_held_in_floats(tiny):
    model = tiny("llama", "bfloat16", **SIZES, vocab_size=2**17, tie_word_embeddings=True)
    tracemalloc.start()
    try:
        start_bare(model, quantization="q8_0").shutdown()
        assert tracemalloc.get_traced_memory()[1] < 2**17 * 128 * 4 / 2
    finally:
        tracemalloc.stop()
