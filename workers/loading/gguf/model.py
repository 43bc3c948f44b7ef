"""A GGUF file's keys and tensors, which a family turns back into what the converter was given.

Each family's file has a table `GGUF`, with a function for each `general.architecture` that it
reads. That function returns the config.json, and has the tensors renamed and restored.
"""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Context, Decimal
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.kernels.rotary import yarn_amplitude
from samebit.workers.loading.gguf.header import Header
from samebit.workers.loading.gguf.repacking import with_own_scales
from samebit.workers.loading.tensors import Tensor, picked_rows
from samebit.workers.protocol import CheckpointError

T = TypeVar("T")
Config = dict[str, Any]
_Count = Annotated[int, Meta(ge=0)]

# Tensors that are settings: each holds a divisor for every rotary frequency.
_ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# Keys that would change the numbers, and the values at which they do not.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "pooling_type": (0, 3),  # none, or the last token
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "realtime_delay_tokens": (0,),
    "rope.scaling.yarn_ext_factor": (1,),
}
# Other names of keys: an older one of llama.cpp's, and those that Ollama's converter writes.
_SPELLINGS: Mapping[str, str] = {
    "rope.scaling.factor": "rope.scale_linear",
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "attention.temperature_scale": "rope.scaling_beta",
}
_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*)", re.DOTALL)
_STACKED = re.compile(r"(_exps|attn_[kv]_b)\.")  # a matrix for each expert or head


class GgufModel:
    """A GGUF file. Keys are named without the architecture, and layer tensors without `blk.N.`."""

    def __init__(self, header: Header, architecture: str, draft_layer: bool = False) -> None:
        """With `draft_layer`, it stands for a model whose only layer is the first that drafts."""
        self._header, self._prefix = header, f"{architecture}."
        for key, allowed in _NEUTRAL.items():
            if (value := self.typed(key, Any, allowed[0])) not in allowed:
                raise self.refuse(f"{architecture}.{key}={value!r}")
        if "prism.hadamard.version" in header.metadata:
            raise self.refuse("a Hadamard transform in the weights (prism.hadamard)")
        self._num_blocks = self.get("block_count", 0)
        drafting = self.get("nextn_predict_layers", 0)  # the last blocks only draft tokens
        count = self._num_blocks - drafting
        self.layers = range(count, count + 1) if draft_layer else range(count)
        if not draft_layer and self.has(f"blk.{count}.nextn.eh_proj.weight") and count > 0:
            self._require_model()
        num_needed = 1 if draft_layer else self._num_blocks
        if num_needed > len(header.tensors) or not self.has("token_embd.weight"):
            raise CheckpointError(f"{header.path} lacks the tensors of {self._num_blocks} layers")
        if count <= 0 or (draft_layer and not drafting):
            raise self.refuse(f"block_count={self._num_blocks}, nextn_predict_layers={drafting}")
        self._longest = max(max(tensor.shape) for tensor in header.tensors.values())
        self.hidden_size = self.width("embedding_length")
        self.context_length = self.get("context_length", 0)
        self.num_heads = self.uniform("attention.head_count")
        if not (self.hidden_size and self.context_length and self.num_heads):
            raise self.refuse("a model without embedding_length, context_length or head_count")
        key_length = self.get("attention.key_length", self.hidden_size // self.num_heads)
        self.head_dim = self.get("attention.key_length_mla", key_length)
        self.fitting("attention.head_count times key_length", self.num_heads * self.head_dim)
        self.num_experts = self.get("expert_count", 0)
        routers = {t.shape[0] for name, t in header.tensors.items() if "ffn_gate_inp.w" in name}
        if (routers or {0}) != {self.num_experts}:
            stated = f"{architecture}.expert_count is {self.num_experts:,}"
            raise CheckpointError(f"{header.path}: {stated}, which does not fit its routers")

        self._names: dict[str, str] = {}
        self._tensors: dict[tuple[int | None, str], Tensor] = {}  # by layer and name
        for tensor in with_own_scales(header.tensors).values():
            match = _NAME.match(tensor.name)
            assert match is not None
            layer, name = int(match[1]) if match[1] else None, match[2]
            if tensor.format and len(tensor.shape) != 2 + bool(_STACKED.search(name)):
                raise CheckpointError(f"{tensor.name} is {tensor.format}, but is not a matrix")
            is_draft = layer is not None and count <= layer < self._num_blocks
            is_wanted = layer == count if draft_layer else not is_draft
            if is_wanted and tensor.name not in _ROTARY_TENSORS:
                self._tensors[layer, name] = tensor

    def _require_model(self) -> None:
        if not any(name.startswith("blk.0.") for name in self._header.tensors):
            raise CheckpointError(
                f"{self._header.path} holds only a draft layer; load the model that it belongs to, "
                "with the speculative method 'mtp'"
            )

    def refuse(self, setting: str) -> CheckpointError:
        return CheckpointError(f"{self._header.path}: {setting} is not supported")

    # Keys

    def typed(self, key: str, kind: Any, default: Any = None) -> Any:
        metadata, other = self._header.metadata, _SPELLINGS.get(key, key)
        if (value := metadata.get(self._prefix + key, metadata.get(self._prefix + other))) is None:
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.refuse(f"{self._prefix}{key} ({error})") from None

    def assume(self, values: Mapping[str, object]) -> None:
        """Gives values to the keys that the file lacks."""
        lacking = [key for key in values if self.typed(key, Any) is None]
        self._header.metadata.update({self._prefix + key: values[key] for key in lacking})

    def get(self, key: str, default: T) -> T:
        """Returns a key's value, which must have the default's type."""
        value: T = self.typed(key, _Count if type(default) is int else type(default), default)
        return value

    def fitting(self, name: str, size: int) -> int:
        """Refuses an absurd size, as memory is set aside before any shape is compared."""
        if size > self._longest:
            raise CheckpointError(f"{self._header.path}: {name} is {size:,}, which fits no tensor")
        return size

    def width(self, key: str) -> int:
        return self.fitting(key, self.get(key, 0))

    def by_layer(self, key: str, default: int = 0) -> list[int]:
        value = self.typed(key, _Count | list[_Count | bool], default)
        if isinstance(value, int):
            return [self.fitting(key, value)] * len(self.layers)
        if len(value) != self._num_blocks:
            raise self.refuse(f"{key} with {len(value)} values for {self._num_blocks} layers")
        return [self.fitting(key, int(value[layer])) for layer in self.layers]

    def uniform(self, key: str, default: int = 0) -> int:
        """Returns the size that all layers have, but for those without the part, which have 0."""
        if len(values := set(self.by_layer(key, default)) - {0}) > 1:
            raise self.refuse(f"{key} that differs between layers")
        return max(values, default=0)

    def ssm_heads(self) -> tuple[int, int, int]:
        """Returns the recurrent layers' groups, their heads, and the width of all heads."""
        groups, heads = self.get("ssm.group_count", 0), self.get("ssm.time_step_rank", 0)
        width = self.width("ssm.inner_size")
        if not (groups and heads and width) or heads % groups or width % heads:
            raise self.refuse(
                f"ssm.inner_size={width} with ssm.time_step_rank={heads} and "
                f"ssm.group_count={groups}"
            )
        self.fitting("ssm.group_count times state_size", groups * self.get("ssm.state_size", 0))
        return groups, heads, width

    def sizes(self, model_type: str) -> Config:
        return {
            "model_type": model_type,
            "vocab_size": self._header.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": not self.has("output.weight"),
            "hidden_size": self.hidden_size,
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": self.num_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context_length,
            "rms_norm_eps": self.typed("attention.layer_norm_rms_epsilon", float),
        }

    def windows(self, period: int) -> Config:
        """Returns the window settings. By default each `period`'s last layer has no window."""
        key, window = "attention.sliding_window_pattern", self.get("attention.sliding_window", 0)
        given = self.typed(key, Annotated[int, Meta(gt=0)] | list[bool], period)
        pattern = self.by_layer(key) if isinstance(given, list) else None
        slides = pattern or [(layer + 1) % given for layer in self.layers]
        kinds = ["sliding_attention" if each and window else "full_attention" for each in slides]
        return {"sliding_window": window or self.context_length, "layer_types": kinds}

    def rope(self) -> Config:
        rope: Config = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 1e4)}
        if (width := self.get("rope.dimension_count", self.head_dim)) != self.head_dim:
            rope["partial_rotary_factor"] = self.share_of_head(width)
        kind = self.typed("rope.scaling.type", Literal["none", "linear", "yarn", "longrope"])
        original = self.get("rope.scaling.original_context_length", 0) or self.context_length
        factor = 0.0 if kind == "none" else self.get("rope.scaling.factor", 0.0)
        amplitude = self.get("rope.scaling.attn_factor", 0.0) or 1.0
        fixed, short, long = map(self.divisors, _ROTARY_TENSORS)
        if fixed or short or long:
            if factor not in (0, 1):
                raise self.refuse("rope.scaling.factor beside a tensor of rotary factors")
            # Llama 3's scaling is stored as its result, which is LongRoPE with one set of factors.
            return rope | {
                "rope_type": "longrope",
                "short_factor": fixed or short,
                "long_factor": fixed or long,
                "original_max_position_embeddings": self.context_length if fixed else original,
                "attention_factor": amplitude,
            }
        if factor and kind == "yarn":
            return rope | self._yarn(factor, amplitude, original)
        if amplitude != 1:
            raise self.refuse("rope.scaling.attn_factor without YaRN or LongRoPE")
        return rope | ({"rope_type": kind or "linear", "factor": factor} if factor else {})

    def _yarn(self, factor: float, multiplier: float, original_length: int) -> Config:
        yarn = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length,
            "beta_fast": self.typed("rope.scaling.yarn_beta_fast", float),
            "beta_slow": self.typed("rope.scaling.yarn_beta_slow", float),
            "truncate": self.typed("rope.scaling.yarn_truncate", bool),
        }
        if not 0 < factor < math.inf:
            raise self.refuse(f"rope.scaling.factor={factor}")
        if log_multiplier := self.get("rope.scaling.yarn_log_multiplier", 0.0):
            if multiplier != 1:
                raise self.refuse("rope.scaling.attn_factor beside yarn_log_multiplier")
            yarn |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
        elif multiplier != 1:
            yarn["attention_factor"] = multiplier * yarn_amplitude(factor, 1.0)
        # llama.cpp does not read this key, which the converter fills from either of two settings.
        # Where it is the default anyway, as in OLMo 3, fingerprints rest on its last digits.
        elif math.isclose(
            stated := self.get("rope.scaling.yarn_attn_factor", 0.0),
            yarn_amplitude(factor, 1.0),
            rel_tol=1e-6,
        ):
            yarn["attention_factor"] = stated
        return {name: value for name, value in yarn.items() if value is not None}

    def proportional_rope(self) -> Config:
        """Reads a rotary in which the pairs that do not turn have a huge divisor."""
        num_turning = 2 * self.divisors("rope_freqs.weight").count(1.0)
        return {
            "rope_type": "proportional",
            "rope_theta": self.get("rope.freq_base", 1e4),
            "partial_rotary_factor": self.share_of_head(num_turning or self.head_dim),
        }

    def two_ropes(self, full: Config, sliding_theta: float = 1e4) -> Config:
        theta = self.get("rope.freq_base_swa", 0.0) or sliding_theta
        sliding = {"rope_type": "default", "rope_theta": theta}
        return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}

    def require_one_rope(self) -> None:
        if self.typed("rope.freq_base_swa", float) not in (None, self.get("rope.freq_base", 1e4)):
            raise self.refuse(f"{self._prefix}rope.freq_base_swa, other than freq_base,")

    def share_of_head(self, width: int) -> float:
        """Returns a factor that, times the head's width and rounded down, gives `width`."""
        whole = self.head_dim or 1
        return width / whole if int(width / whole * whole) == width else (width + 0.5) / whole

    def divisors(self, name: str) -> list[float]:
        if (tensor := self._header.tensors.get(name)) is None:
            return []
        if tensor.format or len(tensor.shape) > 1 or tensor.shape[0] > self.head_dim:
            raise self.refuse(f"{name} as {tensor.stored_type} of shape {list(tensor.shape)}")
        values: list[float] = tensor.read(0, tensor.shape[0], "float32").tolist()
        return values

    # Tensors

    def has(self, full_name: str) -> bool:
        return full_name in self._header.tensors

    def has_in_layers(self, *names: str) -> bool:
        return any(self.has(f"blk.{layer}.{name}") for layer in self.layers for name in names)

    def rename(self, names: Mapping[str, str]) -> None:
        """Adds transformers' names: each for a module's weight and bias, or for one tensor."""
        self._names |= names

    def restore(self, pattern: str, undo: Callable[[Tensor], Tensor]) -> None:
        """Undoes what the converter did to the tensors whose names match."""
        tensors = self._tensors
        tensors |= {key: undo(t) for key, t in tensors.items() if re.fullmatch(pattern, key[1])}

    def split(self, layer: int, name: str, heights: Mapping[str, int]) -> None:
        """Splits a module's weight and bias into several modules', if the layer has it."""
        for kind in ("weight", "bias"):
            if whole := self._tensors.pop((layer, f"{name}.{kind}"), None):
                rows = range(require_size(whole, 0, sum(heights.values())))
                for own, height in heights.items():
                    if (layer, f"{own}.{kind}") in self._tensors:
                        raise self.refuse(f"{whole.name} beside {own}.{kind}")
                    self._tensors[layer, f"{own}.{kind}"] = picked_rows(whole, rows[:height])
                    rows = rows[height:]

    def split_qkv(self, layer: int, query_rows: int, key_rows: int) -> None:
        """Undoes the converter's --fuse-qkv."""
        if self.has(f"blk.{layer}.attn_output.weight"):  # a delta net's qkv stays whole
            self.split(layer, "attn_qkv", dict(attn_q=query_rows, attn_k=key_rows, attn_v=key_rows))

    def keep_scale(self, module: str) -> None:
        """Gives a module ones for the `.scale` that has gone into its NVFP4 weights."""
        for layer in self.layers:
            if scale := self._header.tensors.get(f"blk.{layer}.{module}.scale"):
                ones = scale.view(lambda a, b, dtype: convert(np.ones(b - a, np.float32), dtype))
                self._tensors.setdefault((layer, f"{module}.scale"), ones)

    def drop(self, prefixes: tuple[str, ...]) -> bool:
        """Leaves out the tensors whose names start so, and returns whether there were any."""
        count = len(self._tensors)
        self._tensors = {k: t for k, t in self._tensors.items() if not t.name.startswith(prefixes)}
        return len(self._tensors) < count

    def unpair_rotary_rows(self) -> None:
        """Undoes the converter's order, in which the two rows that turn together are neighbours."""

        def undo(tensor: Tensor) -> Tensor:
            rows = np.arange(tensor.shape[0])
            halves = rows // (self.head_dim or 1) * 2 + rows % 2
            return picked_rows(tensor, np.argsort(halves, kind="stable"))

        self.restore(r"attn_[qk]\.\w+", undo)

    def tensors(self) -> dict[str, Tensor]:
        """Returns tensors by transformers' names. An unknown one keeps its name, to be refused."""
        tensors = {}
        for (layer, name), tensor in self._tensors.items():
            module, _, kind = name.rpartition(".")
            if name not in self._names and module not in self._names:
                tensors[tensor.name] = tensor
                continue
            own = self._names.get(name) or f"{self._names[module]}.{kind}"
            tensors[own if layer is None else f"{self._names['blk']}.{layer}.{own}"] = tensor
        return tensors


def require_size(tensor: Tensor, dimension: int, size: int) -> int:
    if tensor.shape[dimension : dimension + 1] != (size,):
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, but the file's keys need "
            f"{size:,} {('rows', 'columns')[dimension]}"
        )
    return size


def less_one(norm: Tensor) -> Tensor:
    """Subtracts the 1 that the converter has added, as the family's equations add it again."""
    return norm.view(lambda a, b, dtype: convert(norm.read(a, b, "float32") - np.float32(1), dtype))


def log_rates(stored: Tensor) -> Tensor:
    """Recovers A_log from -exp(A_log) in decimal, as a maths library's log differs by host."""

    def read(start: int, stop: int, dtype: FloatType) -> HostArray:
        rates, context = -stored.read(start, stop, "float32"), Context(prec=30, traps=[])
        if not (rates >= 0).all():
            raise CheckpointError(f"{stored.name} holds {-rates.min()}, but must be negative")
        logs = [float(Decimal.from_float(rate).ln(context)) for rate in rates.tolist()]
        return convert(np.array(logs).astype(np.float32), dtype)

    return stored.view(read)


def reshaped(small: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Gives a small tensor another shape. One of the wrong size stays as it is, to be refused."""
    if small.format or small.shape == shape or math.prod(small.shape) != math.prod(shape):
        return small

    def read(start: int, stop: int, dtype: FloatType) -> HostArray:
        return small.read(0, small.shape[0], dtype).reshape(shape)[start:stop]

    return small.view(read, shape=shape)


def unsqueezed(taps: Tensor) -> Tensor:
    """Gives a convolution's weight back the dimension of 1 that the converter has dropped."""
    if taps.format or len(taps.shape) != 2:  # and so refused under its own shape
        return taps
    shape = (taps.shape[0], 1, taps.shape[1])
    return taps.view(lambda a, b, dtype: taps.read(a, b, dtype)[:, None], shape=shape)
