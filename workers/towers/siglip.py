"""SigLIP's vision transformer, which several towers start with."""

from msgspec import Struct

from samebit.kernels.dtypes import HostArray
from samebit.workers.graph.scope import Heads, Scope, activate
from samebit.workers.graph.values import GivenIds, Input, Value
from samebit.workers.models.config import Positive, Size, activation_named


class Siglip(Struct, kw_only=True):
    """A `vision_config`."""

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    def states(self, m: Scope) -> Value:
        h = self.embed(m.at("embeddings"))
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"encoder.layers.{i}"), h)
        return m.layer_norm("post_layernorm", h, self.layer_norm_eps)

    def embed(self, m: Scope) -> Value:
        patches = Input(name="patches", width=3 * self.patch_size**2)
        h = m.linear("patch_embedding", patches, self.hidden_size, bias=True)
        return h + m.embed("position_embedding", self.side**2, h.width, GivenIds("places"))

    def layer(self, m: Scope, h: Value) -> Value:
        eps = self.layer_norm_eps
        h = h + self.attention(m.at("self_attn"), m.layer_norm("layer_norm1", h, eps))
        x = m.linear("mlp.fc1", m.layer_norm("layer_norm2", h, eps), self.intermediate_size, True)
        return h + m.linear(
            "mlp.fc2", activate(x, activation_named(self.hidden_act)), h.width, True
        )

    def attention(self, m: Scope, x: Value) -> Value:
        count = self.num_attention_heads
        heads = Heads(count, count, x.width // count)
        q, k, v = m.linears(("q_proj", "k_proj", "v_proj"), x, heads, bias=True)
        return m.linear("out_proj", m.attention(q, k, v, heads, causal=False), x.width, bias=True)

    def inputs(
        self, patches: HostArray, places: tuple[HostArray, HostArray]
    ) -> dict[str, HostArray]:
        return {"patches": patches, "places": places[0] * self.side + places[1]}

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size
