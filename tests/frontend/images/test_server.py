"""Images through real processes, and the bits that a release promises for them."""

import hashlib
import json

import numpy as np
import psutil
import pytest

from samebit import ImageTile
from tests.checkpoints import TOWERS, VOCAB_SIZE
from tests.engines import greedy, one, start
from tests.images import as_file, data_url, picture, png_of_zeros
from tests.processes import status_bytes
from tests.servers import Server, refusal

CHAT = "/v1/chat/completions"
PROCESSES = {"ENGINE_MULTIPROCESSING": "1"}


def about(file):
    content = [{"type": "image_url", "image_url": {"url": data_url(file)}}]
    return dict(
        messages=[{"role": "user", "content": content}], max_tokens=4, logprobs=True, seed=1
    )


@pytest.mark.slow
def test_a_recording_server_on_two_ranks_refuses_a_bomb_and_survives_a_crash(
    tiny, tmp_path, samebit
):
    record, body = tmp_path / "record.jsonl", about(as_file(picture(70, 45), "JPEG"))
    with Server(tiny("idefics3"), "-tp=2", f"--record={record}", environment=PROCESSES) as server:
        first = server.post(CHAT, **body)
        process = [psutil.Process(server.process.pid)]
        before = status_bytes(process, "VmHWM")
        error = refusal(server.http.post(CHAT, json=about(png_of_zeros(50_000))))
        assert "messages[0].content[0] is too large" in error["message"]
        assert status_bytes(process, "VmHWM") - before < 16 << 20
        server.core().kill()
        assert server.post(CHAT, **body)["choices"] == first["choices"]
        assert server.stream(CHAT, **body)[0]["system_fingerprint"] == first["system_fingerprint"]
    assert json.loads(record.read_text().splitlines()[1])["samebit"]["records"][0]["prompt_tiles"]
    status, printed, _ = samebit("verify", tiny("idefics3"), record, "--num-threads=1")
    assert (status, printed) == (0, "4 of 4 verified (1 with an error that recurs)\n")


# A tile's height, width and tokens, then the fingerprint and the digest of the logits.
PINS = {
    "idefics3": (48, 48, 16, "570371cab5a42c1f", "d59daed0b8342e95"),
    "mistral3": (24, 36, 6, "478ba5f7da4f0adc", "91d30ceb0ef09513"),
    "qwen2_5_vl": (48, 60, 20, "9b686a5213b252db", "8b4121e917742c77"),
    "qwen3_vl": (24, 36, 6, "02c0f562511e4c17", "18b45d99045f2175"),
    "qwen3_vl_moe": (24, 36, 6, "972381798b597686", "8481894b074347a2"),
    "qwen3_5": (24, 36, 6, "bb507a32e1fc5a2d", "5e862a6c113ddcb8"),
    "qwen3_5_moe": (24, 36, 6, "843891c9f8cec06c", "35d4d5e56ffb7a98"),
    "gemma3": (40, 40, 25, "211983ead1eefca0", "208c1efc7f5fd3af"),
    "gemma4": (12, 18, 6, "b47fea7a55b30cad", "659a34d17683c93f"),
    "gemma4_large": (12, 18, 6, "bcb3bb8db984a736", "aa76b3e898451678"),
    "gemma4_unified": (12, 18, 6, "56825877c2070c6e", "b3eaefba3c284344"),
}


@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_keeps_its_bits_and_its_fingerprint(tiny, name):
    """Dummy weights and given tiles, so that neither torch nor Pillow has a part in them."""
    height, width, num_tokens, *expected = PINS[name]
    pixels = (np.arange(3 * height * width) * 7919 % 251).astype(np.uint8).tobytes()
    prompt = {"prompt_token_ids": [5, *[VOCAB_SIZE] * num_tokens, 6]}
    prompt["multi_modal_data"] = {"image": ImageTile(height, width, pixels)}
    args = dict(load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True)
    with start(tiny(name), **args) as llm:
        output = one(llm, prompt, greedy(2, return_logits=True, detokenize=False))
    logits = output.outputs[0].logits.numpy()
    assert np.isfinite(logits).all()
    assert [output.fingerprint, hashlib.sha256(logits.tobytes()).hexdigest()[:16]] == expected
