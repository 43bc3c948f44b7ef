"""Reads rotary settings: transformers 5's `rope_parameters`, or `rope_theta` and `rope_scaling`."""

from collections.abc import Mapping

from msgspec import Struct

from samebit.kernels.rotary import Rotary, RotaryTable, yarn_amplitude
from samebit.workers.graph.values import Rope
from samebit.workers.models.config import (
    Config,
    LayerType,
    NonNegative,
    Positive,
    Size,
    parse,
    require,
)
from samebit.workers.protocol import CheckpointError

# The scalings whose angles need not depend on a sequence's length, and what each must be given.
_TYPES: Mapping[str, tuple[str, ...]] = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
# Published configs have these, and neither transformers nor vLLM reads them.
_IGNORED = ("attn_factor", "extrapolation_factor", "finetuned")


class _Spellings(Struct):
    rope_scaling: Config | None = None
    rope_parameters: Config | None = None


class _Choices(Struct):
    """Settings that are resolved here into those of `Rotary`."""

    original_max_position_embeddings: Size
    factor: Positive | None = None
    mscale: NonNegative = 0.0
    mscale_all_dim: NonNegative = 0.0
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()


def rope_settings(
    config: Config, layer_type: LayerType = "full_attention", *, scales_all: bool = False
) -> Config | None:
    """Returns a layer type's settings in one spelling, or None if sliding layers have none.

    Settings that name no kind of layer are those of full layers, or with `scales_all` of both.
    """
    is_scaled = scales_all or layer_type == "full_attention"
    spelled = parse(config, _Spellings)
    given = spelled.rope_scaling or spelled.rope_parameters or {}
    by_layer = next((s for s in (given, spelled.rope_parameters) if s and layer_type in s), None)
    if by_layer is not None:
        # transformers may save flat settings beside these, and does not read them.
        own = parse({layer_type: by_layer[layer_type]}, dict[str, Config | None])[layer_type] or {}
        given = own | given if is_scaled and by_layer is not given else own
    elif not is_scaled:
        return None
    given = {key: value for key, value in given.items() if value is not None}
    given.setdefault("rope_type", given.pop("type", "default"))
    return given


def read_rotary(
    config: Config,
    given: Config | None,
    theta: float,
    trained_length: int,
    max_model_len: int | None = None,
    *,
    partial: bool = False,
) -> Rotary:
    """Reads what `rope_settings` has `given`. With `partial`, a part of a head may turn."""
    source = f"config.json's {'rope_scaling' if config.get('rope_scaling') else 'rope_parameters'}"
    given = {"rope_type": "default", "rope_theta": theta} | (given or {})
    kind = given["rope_type"]
    if not isinstance(kind, str) or kind not in _TYPES:
        raise CheckpointError(
            f"{source}: rope_type {kind!r} is not supported; these, whose angles do not depend on "
            f"the sequence's length, are: {', '.join(_TYPES)}"
        )
    for key in _TYPES[kind]:
        if key not in given:
            raise CheckpointError(f"{source}: rope_type {kind!r} needs {key}")
    # M-RoPE shares the angles out among an image's axes, and a text has one axis.
    given = {key: x for key, x in given.items() if key not in _IGNORED and "mrope" not in key}
    if (share := config.get("partial_rotary_factor")) is not None:
        given.setdefault("partial_rotary_factor", share)
    if not partial and kind != "proportional":
        require(given, source, partial_rotary_factor=1)
    if kind in ("llama3", "yarn", "longrope"):
        key = "original_max_position_embeddings"
        given[key] = config.get(key) or given.get(key, trained_length)
        _resolve(given, parse(given, _Choices, source), trained_length, max_model_len)
    return parse(given, Rotary, source)


def _resolve(
    given: Config, choices: _Choices, trained_length: int, max_model_len: int | None
) -> None:
    original = choices.original_max_position_embeddings
    factor = given["factor"] = choices.factor or trained_length / original
    if given["rope_type"] == "yarn" and {"mscale", "mscale_all_dim"} <= given.keys():
        del given["mscale"], given["mscale_all_dim"]
        if choices.mscale and choices.mscale_all_dim:
            above = yarn_amplitude(factor, choices.mscale)
            below = yarn_amplitude(factor, choices.mscale_all_dim)
            given.setdefault("attention_factor", above / below)
    if given["rope_type"] == "longrope":
        # transformers switches as a sequence grows, so its prefill and decode disagree.
        del given["short_factor"], given["long_factor"]
        is_long = (max_model_len or original) > original
        given["factors"] = choices.long_factor if is_long else choices.short_factor


def rope_of(rotary: Rotary, head_dim: int, *, interleaved: bool = False) -> Rope:
    is_whole = rotary.rope_type == "proportional"  # its other pairs turn by an angle of 0
    width = head_dim if is_whole else int(head_dim * rotary.partial_rotary_factor)
    if width % 2 or not width:
        raise CheckpointError(
            f"config.json: head_dim and partial_rotary_factor leave {width} elements to turn, "
            "but they turn in pairs"
        )
    if rotary.rope_type == "longrope" and len(rotary.factors) != width // 2:
        raise CheckpointError(
            f"config.json: short_factor and long_factor need {width // 2} entries each, "
            f"not {len(rotary.factors)}"
        )
    return Rope(RotaryTable(rotary, width), head_dim, interleaved)


def longest_context(rotary: Rotary, trained_length: int) -> int:
    stretched = {
        "linear": trained_length * rotary.factor,
        "yarn": rotary.original_max_position_embeddings * rotary.factor,
    }
    return max(trained_length, int(stretched.get(rotary.rope_type, 0)))
