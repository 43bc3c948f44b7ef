"""MPNet: RoBERTa, with a learned score for the distance from query to key in every layer."""

from collections.abc import Mapping
from typing import ClassVar

from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value
from samebit.workers.models.bert import XLMRoberta
from samebit.workers.models.config import Size

_NUM_BUCKETS = 32
# Each distance below 8 has a bucket. From there, one starts at 8 * 2^(n / 2), rounded up.
_BUCKET_STARTS = (*range(1, 9), 12, 16, 23, 32, 46, 64, 91)


def _bucket(distance: int) -> int:
    """Returns a distance's bucket. Keys after the query get the second half of the buckets."""
    return sum(abs(distance) >= start for start in _BUCKET_STARTS) + 16 * (distance > 0)


class MPNet(XLMRoberta, kw_only=True):
    model_type: ClassVar[str] = "mpnet"
    class_prefix: ClassVar[str] = "MPNet"
    base_name: ClassVar[str] = "mpnet"
    # transformers has these two built in, whatever the config says.
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        XLMRoberta.unfollowed, relative_attention_num_buckets=_NUM_BUCKETS, pad_token_id=1
    )

    vocab_size: Size = 30527

    def layer(self, m: Scope, h: Value) -> Value:
        reach = _BUCKET_STARTS[-1]
        buckets = [_bucket(distance) for distance in range(-reach, reach + 1)]
        bias = Scope().position_bias(
            "encoder.relative_attention_bias", _NUM_BUCKETS, self.num_attention_heads, buckets
        )
        q, k, v = m.at("attention.attn").linears(("q", "k", "v"), h, self.heads, bias=True)
        a = m.attention(q, k, v, self.heads, causal=False, position_bias=bias)
        h = h + m.linear("attention.attn.o", a, h.width, bias=True)
        h = self.norm(m, "attention.LayerNorm", h)
        return self.norm(m, "output.LayerNorm", h + self.mlp(m, h))

    @property
    def num_token_types(self) -> int:
        return 0
