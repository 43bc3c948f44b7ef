"""Granite 4: each layer mixes positions by attention or by Mamba-2, and may have experts."""

from typing import ClassVar, Literal

from msgspec import Struct, field

from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Rope, Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Count, Size, parse, require_one_a_layer
from samebit.workers.models.granite import granite_from_gguf
from samebit.workers.models.granite_moe import GraniteMoeShared, shared_mlp_from_gguf
from samebit.workers.models.mamba import Mamba, mamba_from_gguf, require_unlimited_steps

_LayerType = Literal["attention", "full_attention", "mamba", "linear_attention"]
_MAMBA_TYPES = ("mamba", "linear_attention")


class _MambaSettings(Struct):
    """These are read apart, to stay out of the fingerprint of a model without Mamba layers."""

    mamba_n_heads: Size = 128
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_expand: Size = 2
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False


class _OtherNames(Struct):
    layers_block_type: list[_LayerType] | None = None


class GraniteHybrid(GraniteMoeShared, kw_only=True):
    model_type: ClassVar[str] = "granitemoehybrid"
    class_prefix: ClassVar[str] = "GraniteMoeHybrid"

    shared_intermediate_size: Size = 1024
    position_embedding_type: str | None = None
    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]
    # The config's default is 8. This one keeps the fingerprints of models without experts.
    num_local_experts: Count | None = 0  # type: ignore[assignment]
    num_experts_per_tok: Count | None = 2  # type: ignore[assignment]
    # Set by `resolve`
    mamba: Mamba | None = field(default=None, name="_mamba")
    mamba_layers: tuple[int, ...] = field(default=(), name="_mamba_layers")

    def mixer(self, m: Scope, x: Value, i: int) -> Value:
        if self.mamba and i in self.mamba_layers:
            return self.mamba(m.at("mamba"), x, self.activation, self.rms_norm_eps)
        return super().mixer(m, x, i)

    def mlp(self, m: Scope, x: Value) -> Value:
        return super().mlp(m, x) if self.num_local_experts else self.shared_mlp(m, x)

    def rope(self, i: int) -> Rope | None:
        return super().rope(i) if self.position_embedding_type == "rope" else None

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        self.num_local_experts = config.get("num_local_experts", 8) or 0
        self.num_experts_per_tok = (self.num_experts_per_tok or 0) if self.num_local_experts else 2
        kinds = self.layer_types or parse(config, _OtherNames).layers_block_type
        kinds = kinds or ["mamba"] * self.num_hidden_layers
        self.mamba_layers = tuple(i for i, kind in enumerate(kinds) if kind in _MAMBA_TYPES)
        if self.mamba_layers:
            require_one_a_layer("layer_types", kinds, self.num_hidden_layers)
        self.mamba = self.read_mamba(config) if self.mamba_layers else None
        super().resolve(config, max_model_len)

    def read_mamba(self, config: Config) -> Mamba:
        require_unlimited_steps(config)
        given = parse(config, _MambaSettings)
        head_dim, inner = given.mamba_d_head, given.mamba_expand * self.hidden_size
        return Mamba(
            num_heads=given.mamba_n_heads,
            head_dim=inner // given.mamba_n_heads if head_dim == "auto" else head_dim,
            num_groups=given.mamba_n_groups,
            state_size=given.mamba_d_state,
            num_taps=given.mamba_d_conv,
            conv_bias=given.mamba_conv_bias,
            bias=given.mamba_proj_bias,
        )


def _from_gguf(file: GgufModel) -> Config:
    mamba, kv_heads = mamba_from_gguf(file, "mamba"), file.by_layer("attention.head_count_kv")
    config = granite_from_gguf(file, "granitemoehybrid")
    config |= shared_mlp_from_gguf(file, "_shexp" if file.num_experts else "")
    return config | {
        "layer_types": ["attention" if count else "mamba" for count in kv_heads],
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": file.num_experts,
        "mamba_n_heads": mamba.num_heads,
        "mamba_d_head": mamba.head_dim,
        "mamba_n_groups": mamba.num_groups,
        "mamba_d_state": mamba.state_size,
        "mamba_d_conv": mamba.num_taps,
        "mamba_conv_bias": mamba.conv_bias,
        "mamba_proj_bias": mamba.bias,
    }


GGUF = {"granitehybrid": _from_gguf}
