"""Small functions that programs import from vLLM, and that Samebit has no use for itself."""

import argparse
import gc
import logging
import socket
import sys
import uuid
from typing import Any

from samebit.frontend.api import vllm_options
from samebit.frontend.api.metrics import Counter as Counter
from samebit.frontend.api.metrics import Gauge as Gauge
from samebit.frontend.api.metrics import Metric as Metric
from samebit.frontend.cli.parser import with_dashes
from samebit.frontend.model import gguf_tokenizer, hub
from samebit.frontend.model.load_tokenizer import load_tokenizer
from samebit.frontend.model.model_config import ModelConfig as ModelConfig
from samebit.workers.loading.gguf.header import read_header

CompilationConfig = dict  # nothing is compiled, so the engine takes any
init_logger = logging.getLogger


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes underscores for the dashes in a flag."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args(with_dashes(self, words), namespace)


class _Platform:
    """Where an engine runs if it is left to choose."""

    def is_cuda(self) -> bool:
        import torch

        return bool(torch.version.cuda) and torch.cuda.device_count() > 0

    def is_cpu(self) -> bool:
        return not self.is_cuda()

    def is_rocm(self) -> bool:
        return False

    is_tpu = is_xpu = is_rocm


current_platform = _Platform()


def get_open_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def get_tokenizer(
    tokenizer_name: str,
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **settings: Any,
) -> Any:
    """Returns the tokenizer that an engine would use, with `settings` as its attributes."""
    vllm_options.check({"tokenizer_mode": tokenizer_mode}, vllm_options.ENGINE)
    name = str(tokenizer_name)
    folder = hub.find_folder(name, revision=revision, cache=download_dir, code=trust_remote_code)
    if lack := folder.explain_lack(hub.TOKENIZER_FILES):
        raise ValueError(lack)
    if folder.path.is_dir():
        tokenizer = load_tokenizer(folder.path, trust_remote_code=trust_remote_code)
    else:
        tokenizer = gguf_tokenizer.load_tokenizer(read_header(folder.path)).for_transformers()
    for setting, value in {"name_or_path": name, **settings}.items():
        if not hasattr(tokenizer, setting):
            raise vllm_options.unknown(setting, dir(tokenizer))
        setattr(tokenizer, setting, value)
    return tokenizer


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: Any, *, model_config: object = None
) -> str | None:
    if chat_template is None and tokenizer.chat_template is None:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools))


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """Collects garbage, as a collected engine frees all that it held."""
    gc.collect()


destroy_model_parallel = destroy_distributed_environment = cleanup_dist_env_and_memory


def print_embeddings(embeds: list[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")


def random_uuid() -> str:
    return uuid.uuid4().hex
