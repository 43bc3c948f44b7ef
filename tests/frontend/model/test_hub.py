"""Loading from a hub of our own, which can fail, and from caches that other libraries filled."""

import hashlib
import json
import logging
import shutil
import socket
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
from safetensors.torch import save_file

from samebit import LoRARequest, RequestError, SamplingParams
from samebit.frontend.model.hub import find_folder
from tests.checkpoints import tensors_of
from tests.draft_layers import Oracle
from tests.engines import generate, sampled, start
from tests.images import picture, prompt_with
from tests.released.formats import REPACKED_TYPES, save_ggml
from tests.workers.adapters.making import save_adapter
from tests.workers.loading.files import logits_of, write_gguf

NAME = "owner/model"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as one repository, once `server.failures` requests have had a 503."""

    def do_GET(self):
        folder, path = self.server.folder, unquote(urlsplit(self.path).path)
        self.server.failures -= 1
        if self.server.failures >= 0:
            return self.reply(503, b"")
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        if "/tree/" in path and not self.server.has_tree:
            return self.reply(404, b"")
        if "/tree/" in path:
            entries = [
                dict(type="file", path=name, size=file.stat().st_size, oid="0")
                for name, file in files.items()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if path.startswith("/api/"):
            info = dict(
                id=NAME, sha=self.server.commit, siblings=[{"rfilename": name} for name in files]
            )
            return self.reply(200, json.dumps(info).encode())
        file = folder / path.split("/", 5)[5]
        if file.name in self.server.forbidden:
            return self.reply(403, b"")
        if not file.exists():
            return self.reply(404, b"")
        body, wanted = file.read_bytes(), self.headers["Range"]
        if wanted and self.server.ranges == "fail":
            return self.reply(500, b"")
        if wanted and self.server.ranges == "serve":
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.reply(206, body[first : last + 1])
        return self.reply(200, body)

    do_HEAD = do_GET

    def reply(self, status, body):
        self.server.requests.append(self.path)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        with suppress(ConnectionError):  # the client has read enough
            for at in range(0, len(body) * (self.command == "GET"), 1 << 16):
                self.server.served += self.wfile.write(body[at : at + (1 << 16)])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failures = shutil.copytree(tiny(), tmp_path / "repository"), 0
        server.has_tree, server.commit, server.forbidden = True, "c" * 40, ()
        server.ranges, server.requests, server.served = "serve", [], 0
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("samebit.frontend.model.hub._RETRY_PAUSES", (0, 0))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def fetch_one_by_one(*names):
    """As `from_pretrained` fills a cache."""
    for name in names:
        try:
            huggingface_hub.hf_hub_download(NAME, name)
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            continue


def test_a_503_costs_a_cold_start_only_a_pause_and_a_warm_one_nothing(hub, llm):
    hub.failures = 2
    with start(NAME) as cold:
        assert cold.fingerprint == llm.fingerprint
    hub.failures = 99
    with start(NAME) as warm:
        assert warm.embed("a", use_tqdm=False)[0].outputs == llm.embed("a")[0].outputs
    assert hub.failures == 98


@pytest.mark.parametrize("cached", [(), ("config.json",)])
def test_a_mirror_that_serves_no_tree_fills_the_cache_for_use_offline(
    hub, llm, monkeypatch, cached
):
    hub.has_tree = False
    fetch_one_by_one(*cached)
    for offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        with start(NAME) as engine:
            assert engine.fingerprint == llm.fingerprint
            assert engine.embed("a", use_tqdm=False)[0].outputs == llm.embed("a")[0].outputs


def test_a_hub_that_stays_down_is_named(hub):
    hub.failures = 99
    with pytest.raises(ValueError, match=r"(?s)cannot be fetched from the hub.*503"):
        start(NAME)


@pytest.mark.parametrize("offline", [True, False])
def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(hub, llm, monkeypatch, offline):
    fetch_one_by_one("config.json", "model.safetensors", "tokenizer.json")
    hub.failures = 99
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="has tokenizer_config"):
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        start(NAME)
    hub.failures = 0
    fetch_one_by_one("tokenizer_config.json", "chat_template.jinja", "generation_config.json")
    hub.failures = 99
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    params = SamplingParams(seed=1)
    with start(NAME) as partial:
        assert generate(partial, "a", params)[0].outputs == generate(llm, "a", params)[0].outputs
        with pytest.raises(RequestError, match=r"whether the model has modules\.json"):
            partial.embed("a")


def test_a_file_that_the_hub_said_is_absent_is_absent(hub):
    (hub.folder / "generation_config.json").unlink()
    fetch_one_by_one("modules.json", *(path.name for path in hub.folder.iterdir()))
    hub.failures = 99
    with start(NAME) as engine:
        assert engine.embed("a", use_tqdm=False)[0].finished
        with pytest.raises(RequestError, match=r"whether the model has generation_config\.json"):
            engine.generate("a")


def test_a_cache_serves_offline_without_a_file_that_transformers_never_fetched(hub, llm):
    (hub.folder / "chat_template.json").write_text('{"chat_template": "for the processor"}')
    huggingface_hub.snapshot_download(NAME, ignore_patterns=["chat_template.json"])
    hub.failures = 99
    with start(NAME) as engine:
        assert engine.fingerprint == llm.fingerprint


def test_a_forbidden_shard_is_named_and_the_cached_commit_still_serves_offline(hub, llm):
    find_folder(NAME, weights=True)
    hub.commit, hub.forbidden = "d" * 40, ["model.safetensors"]
    with pytest.raises(ValueError, match=r"model\.safetensors of 'owner/model'.* 403") as error:
        start(NAME)
    assert "connection" not in str(error.value)
    hub.failures = 99
    assert find_folder(NAME, weights=True).commit == "c" * 40


def test_asking_for_a_type_that_a_new_commit_lacks_keeps_the_cached_one(hub, caplog):
    write_gguf(hub.folder, hub.folder / "m-F16.gguf", "F16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
        cached = find_folder(f"{NAME}:F16")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    hub.commit = "d" * 40
    with pytest.raises(ValueError, match="no GGUF file for 'Q4_0'"):
        start(f"{NAME}:Q4_0")
    hub.failures = 99
    assert find_folder(f"{NAME}:F16") == cached
    with pytest.raises(ValueError, match=r"(?s)503.*by its cache, .* one of these: m-F16\.gguf"):
        find_folder(f"{NAME}:Q4_0")


def test_weights_under_any_name_load_from_the_hub_as_from_a_folder(hub, llm):
    (hub.folder / "model.safetensors").rename(hub.folder / "weights[1].safetensors")
    with start(NAME) as engine:
        assert engine.fingerprint == llm.fingerprint


@pytest.mark.parametrize("has_tree", [True, False])
def test_a_gguf_file_is_chosen_by_its_type_and_only_its_parts_are_fetched(
    hub, tmp_path, cores, has_tree
):
    hub.has_tree = has_tree
    (hub.folder / "F16").mkdir()
    first = write_gguf(hub.folder, hub.folder / "F16/m-F16.gguf", "F16", tensors_per_part=12)
    write_gguf(hub.folder, hub.folder / "m-BF16.gguf", "BF16")
    (hub.folder / "model.safetensors").unlink()
    with start(f"{NAME}:f16") as cold, start(first) as local:
        assert cold.fingerprint == local.fingerprint
    fetched = sorted(path.name for path in (tmp_path / "cache").glob("*/snapshots/**/*.*"))
    assert fetched == ["m-F16-00001-of-00002.gguf", "m-F16-00002-of-00002.gguf"]
    with pytest.raises(ValueError, match=r"holds GGUF files; choose one.*m-BF16\.gguf"):
        start(NAME)
    hub.failures = 99
    for address in ("hf.co", "https://huggingface.co"):
        with start(f"{address}/{NAME}:F16") as warm:
            assert warm.fingerprint == cold.fingerprint
        assert cores.all[-1].config.worker.hub_name == NAME  # which Ray's other nodes fetch


def write_large_gguf(hub, keys=None, **more):
    """Returns the first part. Its vocabulary is padded so that each table takes 16 MiB."""
    table = np.zeros((60_000, 72), np.float32)
    more = {"token_embd.weight": table, "output.weight": table} | more
    return write_gguf(hub.folder, hub.folder / "m-F32.gguf", "F32", keys, **more)


def store_last_norm_as_q8_k(hub):
    for path in hub.folder.glob("*.gguf"):
        entry = b"output_norm.weight" + struct.pack("<IQ", 1, 72)
        path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\x0f"))


def cut_off(hub):
    last = max(hub.folder.glob("*.gguf"))
    last.write_bytes(last.read_bytes()[:-100])


ONES = np.ones(72, np.float32)
FAULTS = {  # by the refusal: the file's keys, its tensors, and what happens to it then
    "stored as Q8_K": ({}, {}, store_last_norm_as_q8_k),
    "is cut off": ({}, {}, cut_off),
    "architecture 'rwkv7'": ({"general.architecture": "rwkv7"}, {}, None),
    "pre-tokenizer 'new'": ({"tokenizer.ggml.pre": "new"}, {}, None),
    r"no place for blk\.0\.new": ({}, {"blk.0.new.weight": ONES}, None),
    r"lacks norm\.weight": ({}, {"output_norm.weight": None}, None),
    r"has shape \[32\]": ({}, {"output_norm.weight": ONES[:32]}, None),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("ranges", "tensors_per_part"), [("serve", 12), ("ignore", 0)])
def test_a_gguf_file_is_refused_by_its_header_as_a_local_one_is(
    hub, tmp_path, fault, ranges, tensors_per_part
):
    hub.ranges, (keys, tensors, damage) = ranges, FAULTS[fault]
    first = write_large_gguf(hub, keys, tensors_per_part=tensors_per_part, **tensors)
    if damage:
        damage(hub)
    with pytest.raises(ValueError, match=fault) as remote:
        start(f"{NAME}:F32")
    assert hub.served < 8 << 20  # of 32 MiB; sockets' buffers take some
    assert not list((tmp_path / "cache").rglob("blobs/*"))
    with pytest.raises(ValueError) as local:
        start(first)
    assert str(remote.value) == str(local.value).replace(f"{hub.folder}/", "")


def test_a_missing_part_is_named_before_the_others_are_fetched(hub):
    write_large_gguf(hub, tensors_per_part=12)
    (hub.folder / "m-F32-00002-of-00002.gguf").unlink()
    with pytest.raises(ValueError, match="is missing: it is part 2 of 2"):
        start(f"{NAME}:F32")
    assert hub.served < 8 << 20


def test_what_mends_a_local_file_mends_one_on_the_hub(hub, tiny):
    keys = {"tokenizer.ggml.pre": "new"}
    write_gguf(hub.folder, hub.folder / "m-F32.gguf", "F32", keys, **{"output.weight": None})
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        start(f"{NAME}:F32", tokenizer=tiny(), hf_overrides={"tie_word_embeddings": False})
    with start(f"{NAME}:F32", tokenizer=tiny()) as engine:
        assert generate(engine, "a", SamplingParams(max_tokens=1))[0].finished


@pytest.mark.parametrize("ranges", ["serve", "ignore", "fail"])
def test_a_file_with_a_tensor_of_settings_loads_from_any_mirror(hub, caplog, monkeypatch, ranges):
    monkeypatch.setattr(logging.getLogger("samebit"), "propagate", True)
    hub.ranges, factors = ranges, {"rope_freqs.weight": np.linspace(1, 8, 6, dtype=np.float32)}
    path = write_gguf(hub.folder, hub.folder / "m-F32.gguf", **factors)
    with start(f"{NAME}:F32") as fetched, start(path) as local:
        assert fetched.fingerprint == local.fingerprint
    assert ("cannot be checked before" in caplog.text) == (ranges != "serve")


def test_a_file_of_repacked_types_passes_the_check_of_its_header(hub):
    path = Path(save_ggml(hub.folder, list(REPACKED_TYPES))).rename(hub.folder / "m-IQ3_M.gguf")
    assert logits_of(f"{NAME}:IQ3_M").tobytes() == logits_of(path).tobytes()


def test_a_cached_gguf_file_is_not_asked_for_again(hub):
    write_gguf(hub.folder, hub.folder / "m-F32.gguf", tensors_per_part=12)
    huggingface_hub.hf_hub_download(NAME, "m-F32-00001-of-00002.gguf")
    for cached in ("00001-of", ".gguf"):
        hub.requests.clear()
        start(f"{NAME}:F32").shutdown()
        assert hub.requests and not [path for path in hub.requests if cached in path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "rwkv7"}, "model_type 'rwkv7'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not"),
        ({"hidden_act": "xielu"}, "'xielu' is not supported"),
    ],
)
def test_safetensors_are_refused_by_their_config(hub, tiny, llm, change, message):
    config = json.loads((hub.folder / "config.json").read_text())
    (hub.folder / "config.json").write_text(json.dumps(config | change))
    for model, draft in ((NAME, None), (tiny(), {"model": NAME, "num_speculative_tokens": 2})):
        with pytest.raises(ValueError, match=message):
            start(model, speculative_config=draft)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
    with start(NAME, hf_overrides={key: config.get(key) for key in change}) as mended:
        assert mended.fingerprint == llm.fingerprint


def test_so_are_they_by_the_settings_that_modelopt_saves_apart(hub):
    (hub.folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(ValueError, match="quant_algo='W4A8_AWQ'"):
        start(NAME)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_a_repository_serves_its_safetensors_after_its_gguf_file(hub, llm):
    write_gguf(hub.folder, hub.folder / "m-F32.gguf")
    find_folder(f"{NAME}:F32")
    with start(NAME) as engine:
        assert engine.fingerprint == llm.fingerprint


def test_a_gguf_file_brings_one_mmproj_file_unless_images_are_off(hub, tmp_path):
    write_gguf(hub.folder, hub.folder / "m-F16.gguf", "F16")
    for name in ("mmproj-F16.gguf", "mmproj-F32.gguf"):
        (hub.folder / name).write_text(name)
    for is_off, more in ((True, []), (False, ["mmproj-F16.gguf"])):
        with start(f"{NAME}:F16", language_model_only=is_off):
            fetched = sorted(path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*.*"))
            assert fetched == ["m-F16.gguf", *more]


def test_a_gguf_file_brings_its_mtp_file_only_for_that_method(hub, tmp_path):
    write_gguf(hub.folder, hub.folder / "m-F16.gguf", "F16")
    for name in ("mtp-m-F16.gguf", "mtp-m-F32.gguf", "mtp-other-F16.gguf"):
        (hub.folder / name).write_text(name)
    with pytest.raises(ValueError, match="'mtp', which LlamaForCausalLM does not support"):
        start(f"{NAME}:F16", speculative_config={"method": "mtp"})
    assert not list((tmp_path / "cache").glob("*/snapshots/*/*.*"))
    for is_on, more in ((False, []), (True, ["mtp-m-F16.gguf"])):
        folder = find_folder(f"{NAME}:F16", draft_layer=is_on).path.parent
        assert sorted(path.name for path in folder.iterdir()) == ["m-F16.gguf", *more]


def test_an_mtp_file_may_be_named_in_full(hub):
    (hub.folder / "MTP").mkdir()
    for name in ("m-Q4_0.gguf", "MTP/mtp-m-Q4_0.gguf", "MTP/mtp-m-Q8_0.gguf"):
        (hub.folder / name).write_text(name)
    path = find_folder(f"{NAME}:MTP/mtp-m-Q4_0.gguf", draft_layer=True).path
    assert list(path.parent.parent.rglob("*.gguf")) == [path]
    assert path.read_text() == "MTP/mtp-m-Q4_0.gguf"


def publish(hub, source, shard_of, listed):
    """Serves a checkpoint in other files, of which the index lists some."""
    shutil.rmtree(hub.folder)
    shutil.copytree(source, hub.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = tensors_of(source)
    for file in set(map(shard_of, tensors)):
        save_file({n: x for n, x in tensors.items() if shard_of(n) == file}, hub.folder / file)
    index = {name: shard_of(name) for name in tensors if shard_of(name) in listed}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def test_the_shards_that_llm_compressor_adds_to_a_single_file_are_read(
    hub, tiny, tmp_path, cheap_drafts, monkeypatch
):
    def shard_of(name):
        part = "_mtp" if name.startswith("mtp.") else "_visual" if "visual." in name else ""
        return f"model{part}.safetensors"

    def reply(model):
        with start(model, spec_method="mtp", speculative_config=None) as engine:
            prompt = prompt_with("qwen3_5", "a", picture(40, 50))
            (output,) = generate(engine, [prompt], sampled(12, temperature=2.0))
            return output.outputs[0].token_ids, engine.stats().draft_tokens_accepted

    whole = Oracle(tiny("qwen3_5"), "ForImageTextToText").save(tmp_path / "whole")
    publish(hub, whole, shard_of, set(map(shard_of, ("", "mtp.", "visual."))))
    assert reply(NAME) == reply(whole)
    for file in find_folder(NAME).path.glob("model_*"):  # text needs neither
        file.unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with start(NAME) as engine:
        assert generate(engine, "a", SamplingParams(max_tokens=1))[0].finished


def test_a_draft_layer_is_found_outside_the_index_or_missed_before_the_download(
    hub, tiny, tmp_path, cheap_drafts
):
    def shard_of(name):
        return "mtp.safetensors" if ".layers.2." in name else "model-1.safetensors"

    def fetched():
        return {Path(path).name for path in hub.requests if path.endswith(".safetensors")}

    publish(hub, Oracle(tiny("glm4_moe")).save(tmp_path / "whole"), shard_of, {shard_of("")})
    layer = (hub.folder / "mtp.safetensors").rename(tmp_path / "layer")
    with pytest.raises(ValueError, match="holds no draft layer"):
        start(NAME, speculative_config={"method": "mtp"})
    assert not fetched()
    layer.rename(hub.folder / "mtp.safetensors")
    hub.commit = "d" * 40
    start(NAME).shutdown()
    assert fetched() == {"model-1.safetensors"}
    with start(NAME, speculative_config={"method": "mtp"}) as engine:
        generate(engine, "a", sampled(12, temperature=2.0))
        assert engine.stats().draft_tokens_accepted


def test_a_template_in_chat_template_json_and_an_eos_in_text_config_are_found(hub):
    (hub.folder / "chat_template.jinja").unlink()
    (hub.folder / "chat_template.json").write_text(
        '{"chat_template": "> {{ messages[0].content }}"}'
    )
    (hub.folder / "generation_config.json").write_text('{"text_config": {"eos_token_id": 7}}')
    with start(NAME) as engine:
        [output] = engine.chat([{"role": "user", "content": "hi"}], use_tqdm=False)
        assert (output.prompt, engine.eos_token_ids) == ("> hi", (2, 7))


def test_a_repository_of_bin_files_says_so(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"has pytorch_model\.bin but no safetensors"):
        start(NAME)


@pytest.mark.parametrize("has_config", [False, True])
def test_a_peft_adapter_names_its_base_model(hub, has_config):
    (hub.folder / "model.safetensors").rename(hub.folder / "adapter_model.safetensors")
    Path(hub.folder, "adapter_config.json").write_text('{"base_model_name_or_path": "the/base"}')
    if not has_config:
        (hub.folder / "config.json").unlink()
    for model in (NAME, hub.folder):
        with pytest.raises(ValueError, match="is a PEFT adapter for 'the/base'"):
            start(model)


def test_an_adapter_beside_the_weights_is_refused_unless_requests_can_name_it(hub, tiny, llm):
    adapter = save_adapter(tiny(), hub.folder)
    for model in (NAME, hub.folder):
        with pytest.raises(ValueError, match=r"adapter beside the model.*enable_lora"):
            start(model)
    with start(NAME, enable_lora=True) as engine:
        assert engine.fingerprint == llm.fingerprint != engine.fingerprint_with(adapter)


def test_an_adapter_is_fetched_by_name_once(hub, tiny, tmp_path):
    local = save_adapter(tiny(), tmp_path / "adapter")
    hub.folder = Path(local.path)
    with start(tiny(), enable_lora=True) as engine:
        fetched = LoRARequest("a", 1, NAME)
        assert engine.fingerprint_with(fetched) == engine.fingerprint_with(local)
        hub.failures = 99
        generate(engine, "a", SamplingParams(max_tokens=1), lora_request=fetched)
        assert hub.failures == 99
