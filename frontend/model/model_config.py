"""What programs read from vLLM's `model_config`."""

from functools import cached_property
from pathlib import Path
from typing import Any

from samebit.frontend.api.engine_args import EngineArgs
from samebit.workers.protocol import ModelInfo


class ModelConfig:
    def __init__(
        self, args: EngineArgs, info: ModelInfo, path: Path, sampling_defaults: dict[str, Any]
    ) -> None:
        self.model, self.tokenizer = args.model, args.tokenizer or args.model
        self.max_model_len = info.max_model_len
        self._args, self._info, self._path = args, info, path
        self._sampling_defaults = sampling_defaults

    @property
    def dtype(self) -> Any:
        import torch

        return getattr(torch, self._info.dtype)

    @cached_property
    def hf_config(self) -> Any:
        from transformers import AutoConfig

        path, trusts = self._path, self._args.trust_remote_code
        folder, file = (path, None) if path.is_dir() else (path.parent, path.name)
        config = AutoConfig.from_pretrained(folder, gguf_file=file, trust_remote_code=trusts)
        config.update(self._args.hf_overrides or {})
        return config

    def describe(self) -> dict[str, Any]:
        """Returns what a trainer reads before it starts, as /server_info has it."""
        return {
            "model": self.model,
            "dtype": f"torch.{self._info.dtype}",
            "max_model_len": self.max_model_len,
            "quantization": self._args.quantization,
            "logprobs_mode": self._args.logprobs_mode,
            "return_sampling_mask": False,
            "arithmetic": self._info.arithmetic,
            "kv_cache_dtype": self._args.kv_cache_dtype,
            "sampling_defaults": self._sampling_defaults,
        }

    def get_vocab_size(self) -> int:
        return self._info.vocab_size

    def get_hidden_size(self) -> int:
        return self._info.hidden_size
