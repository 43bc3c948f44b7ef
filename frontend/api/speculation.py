"""Reads `speculative_config`, which has vLLM's keys."""

import os
from collections.abc import Mapping
from typing import Any

from samebit.engine_core.protocol import Speculation
from samebit.frontend.api import validation

# They tune vLLM's way of drafting, and no draft can change a result.
_DRAFT_TUNING = (
    "attention_backend",
    "disable_by_batch_size",
    "draft_lm_head_quantization",
    "draft_sample_method",
    "draft_temperature_scale",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "kv_cache_dtype",
    "max_model_len",
    "moe_backend",
    "num_speculative_tokens_per_batch_size",
    "use_local_argmax_reduction",
)
# Longer odds gain a few percent on dense models, and lose where a row costs more, as with experts.
_DEFAULT_SPECULATION = Speculation(max_draft_tokens=8, min_ngram=2, max_ngram=4, least_chance=0.5)


def draft_model_of(config: Mapping[str, Any]) -> str | None:
    if (model := config.get("model")) is None:
        return None
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    return validation.text("speculative_config's model", name)


def method_of(config: Mapping[str, Any]) -> object:
    """vLLM once had a name for each family's draft layer, such as "qwen3_next_mtp"."""
    method = config.get("method")
    return "mtp" if isinstance(method, str) and method.endswith("_mtp") else method


def parse_speculation(config: object) -> Speculation | None:
    if config is False or config == {}:
        return None
    if config is None:
        return _DEFAULT_SPECULATION
    if not isinstance(config, Mapping):
        raise validation.refuse("speculative_config", "a dict or False", config)
    sizes = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    of_model = ("model", "quantization", "revision")
    for key in (key for key in config if key not in _DRAFT_TUNING):
        validation.one_of("a key of speculative_config", key, ("method", *sizes, *of_model))
    has_model = draft_model_of(config) is not None
    if config.get("method") is not None or not has_model:
        methods = ("draft_model" if has_model else "ngram", "mtp")
        validation.one_of("speculative_config's method", method_of(config), methods)
    for key in of_model[1:]:
        if config.get(key) is not None:
            if not has_model and (key, method_of(config)) != ("quantization", "mtp"):
                raise validation.refuse(
                    f"speculative_config's {key}", "None without a model", config[key]
                )
            validation.text(f"speculative_config's {key}", config[key])
    drafts, shortest, longest = (
        None if config.get(key) is None else validation.integer(key, config[key], 1, 64)
        for key in sizes
    )
    usual = _DEFAULT_SPECULATION
    longest = longest or max(usual.max_ngram, shortest or 0)
    shortest = shortest or min(usual.min_ngram, longest)
    validation.integer("prompt_lookup_min", shortest, 1, longest)
    return Speculation(drafts or usual.max_draft_tokens, shortest, longest)
