"""LFM3: LFM2 with sliding windows, a gate on each attention head, and a norm after each branch."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import field

from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope, activate, rotate
from samebit.workers.graph.values import Rope, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Size
from samebit.workers.models.lfm2 import Lfm2, lfm2_from_gguf
from samebit.workers.models.llama import GGUF_NAMES
from samebit.workers.models.rope import read_rotary, rope_of, rope_settings
from samebit.workers.protocol import CheckpointError

_LayerType = Literal["conv", "full_attention", "sliding_attention"]
_PERIOD: tuple[_LayerType, ...] = ("sliding_attention", "conv", "full_attention", "conv")
_DEFAULT_ROPES: Mapping[str, Config] = dict(
    full_attention=dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.5),
    sliding_attention=dict(rope_theta=1e4),
)


class Lfm3(Lfm2, kw_only=True):
    model_type: ClassVar[str] = "lfm3"
    class_prefix: ClassVar[str] = "Lfm3"
    has_sliding_rotary: ClassVar[bool] = True
    reads_block_keys: ClassVar[bool] = False
    tensor_aliases: ClassVar[Mapping[str, str]] = {r"self_attn\.gate_proj\.": "self_attn.g_proj."}

    vocab_size: Size = 128_000
    hidden_size: Size = 2048
    intermediate_size: Size = 7680
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 128
    pad_token_id: int | None = 124893
    conv_L_cache: Size = 7
    block_auto_adjust_ff_dim: bool = False
    sliding_window: int | None = 256
    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True
    sliding_rotary: Rotary = field(default=Rotary(), name="_sliding_rotary")  # set by `resolve`

    def operator(self, m: Scope, x: Value, i: int) -> Value:
        y = super().operator(m, x, i)
        return self.norm(m, "post_operator_norm", y) if self.use_sandwich_norm else y

    def feed_forward(self, m: Scope, x: Value, i: int) -> Value:
        y = super().feed_forward(m, x, i)
        return self.norm(m, "post_ffn_norm", y) if self.use_sandwich_norm else y

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        (count, groups, size), is_gated = self.heads, self.use_attention_gate
        q, k, v = self.qkv(m, x)
        q = rotate(self.norm(m, "q_norm", q, size), self.rope(i))
        k = rotate(self.norm(m, "k_norm", k, size), self.rope(i))
        a = m.attention(q, k, v, self.heads, window=self.window(i), rounded=not is_gated)
        if is_gated:
            a *= activate(m.linears("g_proj", x, [count], groups=groups)[0], "sigmoid")
        return m.linear("o_proj", a, x.width, self.attention_bias)

    def rope(self, i: int) -> Rope:
        return rope_of(self.sliding_rotary if self.slides(i) else self.rotary, self.heads.head_dim)

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        if "rms_norm_eps" in config:  # transformers' other name for it
            self.norm_eps, self.rms_norm_eps = self.rms_norm_eps, 1e-6
        layers = range(self.num_hidden_layers)
        self.layer_types = self.layer_types or [_PERIOD[i % 4] if i else "conv" for i in layers]
        config = config | {"rope_parameters": config.get("rope_parameters") or _DEFAULT_ROPES}
        super().resolve(config, max_model_len)
        if "sliding_attention" not in self.layer_types:
            return
        if (sliding := rope_settings(config, "sliding_attention")) is None:
            raise CheckpointError("config.json: rope_parameters has no entry for sliding_attention")
        trained = self.max_position_embeddings
        self.sliding_rotary = read_rotary(config, sliding, self.default_theta, trained)

    @property
    def has_windows(self) -> bool:
        return True


def _from_gguf(file: GgufModel) -> Config:
    config, windows = lfm2_from_gguf(file, "lfm3"), file.windows(4)
    file.rename({name: GGUF_NAMES[name] for name in ("attn_q_norm", "attn_k_norm", "attn_output")})
    file.rename(_GGUF_NAMES)
    kinds = zip(config["layer_types"], windows["layer_types"], strict=True)
    return config | {
        **file.two_ropes(file.proportional_rope()),
        "layer_types": ["conv" if own == "conv" else kind for own, kind in kinds],
        "sliding_window": windows["sliding_window"],
        "attention_bias": file.has_in_layers("attn_output.bias"),
        "use_attention_gate": file.has_in_layers("attn_gate.weight"),
        "use_sandwich_norm": file.has_in_layers("post_ffw_norm.weight"),
    }


_GGUF_NAMES = {
    "output_norm": "embedding_norm",
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
GGUF = {"lfm3": _from_gguf}
