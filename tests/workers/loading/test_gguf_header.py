import contextlib
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.frontend.model import gguf_tokenizer
from samebit.workers.loading.gguf.header import TENSOR_TYPES, read_header
from samebit.workers.models import open_checkpoint
from samebit.workers.protocol import CheckpointError
from tests.workers.loading.files import finish, write_raw_gguf

KEYS = {
    "general.alignment": 32,
    "llama.block_count": 1,
    "llama.context_length": 8,
    "llama.embedding_length": 32,
    "llama.feed_forward_length": 32,
    "llama.attention.head_count": [2],
    "llama.rope.freq_base": 1e4,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["a", "b", "ab"],
    "tokenizer.ggml.scores": [0.0, 0.0, -1.0],
    "tokenizer.ggml.bos_token_id": 0,
}
SHAPES = {"token_embd.weight": (3, 32), "rope_freqs.weight": (8,), "blk.0.attn_q.weight": (32, 32)}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("header") / "scratch.gguf"


@pytest.fixture(scope="module")
def sample(scratch):
    arrays = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    return Path(write_raw_gguf(scratch, KEYS, arrays, "Q8_0")).read_bytes()


def header_of(scratch, data):
    scratch.write_bytes(data)
    return read_header(scratch)


def patched(data, after, skip, layout, value):
    """The field that starts `skip` bytes after the text `after` gets another value."""
    at = data.index(after) + len(after) + skip
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


SCALARS = (st.booleans(), st.integers(-(2**31), 2**31 - 1), st.floats(width=32), st.text())
VALUES = st.one_of(*SCALARS, *(st.lists(scalar, min_size=1) for scalar in SCALARS))
TENSORS = st.tuples(st.sampled_from(list(TENSOR_TYPES.values())), st.integers(1, 3))


@settings(max_examples=40)
@given(st.lists(VALUES, max_size=4), st.lists(TENSORS, max_size=3))
def test_what_the_gguf_package_writes_is_read_back(scratch, values, tensors):
    writer, stored = gguf.GGUFWriter(scratch, "llama"), {}
    for number, value in enumerate(values):
        writer.add_key_value(f"key.{number}", value, gguf.GGUFValueType.get_type(value))
    for number, (name, height) in enumerate(tensors):
        kind = gguf.GGMLQuantizationType[name]
        shape = gguf.quant_shape_to_byte_shape((height, 512), kind)
        data = np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8)
        writer.add_tensor(f"t{number}", data, raw_dtype=kind)
        stored[f"t{number}"] = (name, (height, 512), data.tobytes())
    finish(writer)

    header = read_header(scratch)
    for number, value in enumerate(values):
        read = header.metadata[f"key.{number}"]
        np.testing.assert_equal(np.float32(read) if type(value) is float else read, value)
    assert stored == {
        name: (getattr(t, "ggml_type", t.stored_type), t.shape, t.read_raw(0, t.shape[0]).tobytes())
        for name, t in header.tensors.items()
    }


def test_a_file_cut_off_anywhere_is_refused_as_such(scratch, sample):
    for size in range(4, len(sample), 3):
        with pytest.raises(CheckpointError, match="is cut off"):
            header_of(scratch, sample[:size])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 700), st.binary(min_size=1, max_size=4)), max_size=3))
def test_a_damaged_header_is_read_or_refused_and_nothing_else(scratch, sample, damage):
    data = bytearray(sample)
    for at, bytes_ in damage:
        data[at : at + len(bytes_)] = bytes_
    with contextlib.suppress(CheckpointError):
        header = header_of(scratch, data)
        for tensor in header.tensors.values():
            assert tensor.read_raw(0, tensor.shape[0]).nbytes <= len(data)
        open_checkpoint(scratch).find_tensors()
        gguf_tokenizer.generation_config(header)
        gguf_tokenizer.load_tokenizer(header)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ((b"GGUF", -4, "4s", b"PK.."), "is not a GGUF file"),
        ((b"GGUF", 0, ">I", 3), "only little-endian files"),
        ((b"GGUF", 4, "<Q", 2**40), r"cut off.* needs [\d,]+ for its counts"),
        ((b"GGUF", 12, "<Q", 2**64 - 1), r"cut off.* needs [\d,]+ for its counts"),
        ((b"ggml.model", 4, "<Q", 2**31), "needs 2,147,4.* for 'tokenizer.ggml.model'"),
        ((b"ggml.tokens", 8, "<Q", 2**28), "needs 2,147,4.* for 'tokenizer.ggml.tokens'"),
        ((b"ggml.scores", 8, "<Q", 2**29), "needs 2,147,4.* for 'tokenizer.ggml.scores'"),
        ((b"ggml.scores", 4, "<I", 9), "'tokenizer.ggml.scores' has values of the unknown type 9"),
        ((b"ggml.scores", -6, "6s", b"tokens"), "'tokenizer.ggml.tokens' comes twice"),
        ((b"general.alignment", 4, "<I", 0), "general.alignment is not a power of two"),
        ((b"attn_q.weight", 0, "<I", 2**30), "'blk.0.attn_q.weight' has 1073741824 dimensions"),
        ((b"attn_q.weight", 4, "<Q", 48), r"has shape \[32, 48\], which Q8_0 cannot store"),
        ((b"attn_q.weight", 12, "<Q", 2**50), "cut off.* for 'blk.0.attn_q.weight'"),
        ((b"attn_q.weight", 20, "<I", 34), "'blk.0.attn_q.weight' is stored as TQ1_0.*Q4_K"),
        ((b"attn_q.weight", 20, "<I", 777), "is stored as type 777"),
        ((b"attn_q.weight", 24, "<Q", 32), "overlaps the tensor before it"),
    ],
)
def test_a_false_claim_is_refused_by_name_before_memory_is_spent(scratch, sample, field, message):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            header_of(scratch, patched(sample, *field))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_false_count_in_a_large_file_does_not_have_it_read(scratch, sample):
    with scratch.open("wb") as file:
        file.write(patched(sample, b"ggml.tokens", 8, "<Q", 2**24))
        file.truncate(2**28)
    with pytest.raises(CheckpointError, match=r"tokens' would make it longer than 64 MiB"):
        read_header(scratch)
