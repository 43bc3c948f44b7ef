"""The settings' share of the fingerprint. Results are stored under it, so its form is frozen."""

import hashlib
import json
from typing import Any

from msgspec import Struct
from msgspec.structs import fields

from samebit.kernels.interface import NUMERICS_VERSION
from samebit.workers.models.bert import Bert
from samebit.workers.models.config import activation_named
from samebit.workers.models.description import FIRST_FAMILIES, Description
from samebit.workers.models.gpt2 import GPT2
from samebit.workers.models.llama import Llama


def settings_digest(description: Description, dtype: str, arithmetic: str, int8: bool) -> str:
    """`int8` is whether the model has the 8-bit cache."""
    form = canonical_form(description) | ({"kv_cache_dtype": "int8"} if int8 else {})
    identity = (form, dtype, NUMERICS_VERSION, arithmetic)
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def canonical_form(description: Description) -> dict[str, Any]:
    form = {"head": plain(description.head)}
    rules = description.prompt_rules
    if prompt := rules.prompts.get(rules.default_name or ""):
        form["default_prompt"] = [prompt, rules.pools_prompt]
    model = description.model
    if model.model_type not in FIRST_FAMILIES:
        return form | {"model_type": model.model_type, "config": plain(model)}
    assert isinstance(model, Llama | GPT2 | Bert)
    form |= dict(zip(("num_heads", "num_kv_heads", "head_dim"), model.heads, strict=True))
    form |= dict(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        intermediate_size=model.intermediate_size,
        max_positions=model.max_positions,
        default_length=description.default_length,
        tied_output=model.is_tied or None,
        **_first_release_switches(model),
    )
    return {key: value for key, value in form.items() if value is not None}


def _first_release_switches(model: Llama | GPT2 | Bert) -> dict[str, Any]:
    """Returns the settings that the fingerprint hashes, with None for one that is left out."""
    if isinstance(model, Bert):
        return dict(
            is_encoder=True,
            num_layers=model.num_hidden_layers,
            activation=activation_named(model.hidden_act),
            norm="layer",
            norm_eps=model.layer_norm_eps,
            num_token_types=model.num_token_types or None,
            position_pad_id=model.position_ids.pad_id,
        )
    if isinstance(model, GPT2):
        return dict(
            num_layers=model.n_layer,
            activation=activation_named(model.activation_function),
            norm="layer",
            norm_eps=model.layer_norm_epsilon,
            attention_scales=[model.attention_scale(i) for i in range(model.n_layer)],
        )
    layers, is_qwen2 = range(model.num_hidden_layers), model.model_type == "qwen2"
    return dict(
        num_layers=len(layers),
        activation=model.activation,
        norm="rms",
        norm_eps=model.rms_norm_eps,
        qkv_bias=None if model.attention_bias or is_qwen2 else False,
        attention_out_bias=None if model.attention_bias and not is_qwen2 else False,
        mlp_bias=None if model.mlp_bias else False,
        windows=[model.window(i) for i in layers] if model.has_windows else None,
        rotary=plain(model.rotary),
    )


def plain(value: Any) -> Any:
    """Returns plain data without fields at their defaults, so that a release can add one."""
    if isinstance(value, Struct):
        given = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: plain(item) for field, item in given if item != field.default}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value
