"""Images through real processes, and the bits that a release promises for them."""

import hashlib
import json

import numpy as np
import psutil
import pytest

from samebit import ImageTile
from tests.checkpoints import VOCAB_SIZE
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


def test_a_tower_keeps_its_bits_and_its_fingerprint(tiny):
    """Dummy weights and given tiles, so that neither torch nor Pillow has a part in them."""
    pixels = (np.arange(3 * 48 * 48) * 7919 % 251).astype(np.uint8).tobytes()
    prompt = {"prompt_token_ids": [5, *[VOCAB_SIZE] * 16, 6]}
    prompt["multi_modal_data"] = {"image": ImageTile(48, 48, pixels)}
    args = dict(load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True)
    with start(tiny("idefics3"), **args) as llm:
        output = one(llm, prompt, greedy(2, return_logits=True, detokenize=False))
    digest = hashlib.sha256(output.outputs[0].logits.numpy().tobytes()).hexdigest()[:16]
    assert output.fingerprint == "570371cab5a42c1f"
    assert digest == "d59daed0b8342e95"
