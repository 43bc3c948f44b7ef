"""The nodes of a model's graph. Each is one value, [rows, width], and names what it is made from.

A model's equations build plain nodes. The fields under "Fused" are filled in by `fusion`, and the
last few classes are inserted by the other passes.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, TypeVar, dataclass_transform

from samebit.kernels.interface import Activation, Attention, Routing, StateHeads
from samebit.kernels.rotary import PositionTable, RotaryTable

Range = tuple[int, int]
T = TypeVar("T")


class Weight(NamedTuple):
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]  # a matrix is [outputs, inputs]
    transposed: bool = False  # it is stored as [inputs, outputs]
    is_scale: bool = False  # it multiplies, so its neutral value is 1


class Layout(NamedTuple):
    """How a matrix is held. Only weights with the same layout can share one."""

    format: str | None = None  # None: floats of the model's dtype
    column_order: bytes | None = None  # int32


class Part(NamedTuple):
    """A range of a matrix's rows, and of its bias."""

    weight: Weight
    bias: Weight | None
    rows: Range
    # Where ranks may divide it: anywhere, by token id, or between this many groups of heads.
    split_by: Literal["columns", "vocabulary"] | int = "columns"

    @property
    def height(self) -> int:
        return self.rows[1] - self.rows[0]


class Ids(NamedTuple):
    """An integer for each token."""

    source: Literal["tokens", "token_types", "positions"]
    pad_id: int | None = None  # positions count from it, and skip the tokens that equal it


class GivenIds(NamedTuple):
    """An integer for each row, which the program's caller supplies under this name."""

    name: str


class FixedId(NamedTuple):
    """The same token for every row."""

    value: int


AnyIds = Ids | GivenIds | FixedId


class NormWeights(NamedTuple):
    kind: Literal["rms", "layer"]
    width: int  # a wider value is normed in groups of this many columns
    eps: float
    weight: Weight | None
    bias: Weight | None = None
    offset: float = 0  # added to the weight


class Rope(NamedTuple):
    """Turns the first `table.width` elements of each head."""

    table: RotaryTable
    head_dim: int
    interleaved: bool = False  # element 2i turns with 2i + 1, and not i with i + width / 2


class PositionBias(NamedTuple):
    """A learned score for each head and each distance from query to key."""

    weight: Weight  # [buckets, heads]
    buckets: tuple[int, ...]  # of the distances -n to n; a larger one counts as n
    heads: Range


class KeyShift(NamedTuple):
    """Takes their bias off the keys after the rotary, in some dimensions of each head."""

    bias: Part
    dimensions: tuple[bool, ...]


class Clamp(NamedTuple):
    """The settings of gpt-oss's gate: see `Backend.clamped_gate`."""

    alpha: float
    limit: float


class Cache:
    """Stands for one layer's keys and values, or for a recurrence's state."""


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
def _node(cls: type[T]) -> type[T]:
    return dataclass(frozen=True, eq=False, kw_only=True, repr=False)(cls)


@_node
class Value:
    width: int
    rounded: bool = False  # it has the model's dtype, and not float32
    wanted_rows_only: bool = False

    @property
    def inputs(self) -> list["Value"]:
        found = []
        for field in fields(self):
            item = getattr(self, field.name)
            found += [x for x in (item if type(item) is tuple else [item]) if isinstance(x, Value)]
        return found

    def with_inputs(self, change: Callable[["Value"], "Value"]) -> "Value":
        def changed(item: Any) -> Any:
            if type(item) is tuple:
                return tuple(map(changed, item))
            return change(item) if isinstance(item, Value) else item

        return replace(self, **{f.name: changed(getattr(self, f.name)) for f in fields(self)})

    def __add__(self, other: "Value") -> "Value":
        return Pointwise(width=self.width, x=other, plus=self)

    def __mul__(self, other: "Value | float") -> "Value":
        """Multiplies by a number, or by a value whose columns each serve an equal share of ours."""
        return self if other == 1 else Pointwise(width=self.width, x=self, times=other)

    def __getitem__(self, columns: slice) -> "Value":
        start, stop, _ = columns.indices(self.width)
        return Columns(width=stop - start, rounded=self.rounded, x=self, start=start)


@_node
class Input(Value):
    """Rows that the program's caller supplies."""

    name: str = ""


@_node
class Outputs(Value):
    """The last node of a graph with several results. It has no columns of its own."""

    names: tuple[str, ...]
    values: tuple[Value, ...]


@_node
class Embed(Value):
    table: Part
    ids: AnyIds
    # Fused
    plus: Value | None = None


@_node
class ByPosition(Value):
    """Row p of the table, for the token at position p."""

    table: PositionTable


@_node
class Linear(Value):
    """`plus + activation(x @ parts.T + bias) * scale`, with the parts side by side."""

    x: Value
    parts: tuple[Part, ...]
    # Fused
    activation: Activation = "identity"
    gated: bool = False  # two parts: the first is activated, then multiplied by the second
    scale: float = 1.0
    plus: Value | None = None


@_node
class HeadLinear(Value):
    """Each head of `x` times a matrix of its own."""

    x: Value
    matrices: tuple[Part, ...]  # those of other ranks' heads have no rows


@_node
class Norm(Value):
    x: Value
    weights: NormWeights
    # Fused
    plus: Value | None = None


@_node
class Pointwise(Value):
    """`plus + activation(x) * times`."""

    x: Value
    activation: Activation = "identity"
    times: Value | Weight | float | None = None
    plus: Value | None = None


@_node
class Biased(Value):
    """`plus + activation(x + bias) * times`."""

    x: Value
    bias: Weight
    activation: Activation
    times: float | None
    plus: Value | None


@_node
class UnitLength(Value):
    x: Value


@_node
class Rotate(Value):
    x: Value
    rope: Rope
    angles: Value | None = None  # each row's own, in place of its position's row of the table


@_node
class Round(Value):
    x: Value
    rounded: bool = True


@_node
class Columns(Value):
    x: Value
    start: int


@_node
class Concat(Value):
    parts: tuple[Value, ...]


@_node
class MergeRows(Value):
    """Each `count` rows of `x`, side by side as one. Only a tower has this."""

    x: Value
    count: int


@_node
class PickRows(Value):
    """The row of `x` that each id names. Only a tower has this."""

    x: Value
    ids: GivenIds


@_node
class StoreKV(Value):
    """Writes the keys and values of `qkv` to a cache. Its own value is the queries."""

    qkv: Value
    cache: Cache
    heads: Attention
    key_shift: KeyShift | None = None
    # Fused
    norms: tuple[NormWeights | None, ...] = (None, None, None)  # of queries, keys and values
    rope: Rope | None = None
    angles: Value | None = None


@_node
class CausalAttention(Value):
    """Reads a cache that this layer, or an earlier one, has written."""

    q: Value
    cache: Cache
    heads: Attention
    sinks: Part | None = None  # a score for each head
    ids: GivenIds | None = None  # how many later positions each row sees too
    rounded: bool = True


@_node
class EncoderAttention(Value):
    qkv: Value
    heads: Attention
    position_bias: PositionBias | None
    within: GivenIds | None = None  # in a tower: ids that never fall; a row sees those with its own
    rounded: bool = True


@_node
class Route(Value):
    """The ids of the experts that each row chooses, then their weights."""

    logits: Value
    routing: Routing
    bias: Weight | None
    scales: Weight | None


@_node
class GroupedLinear(Value):
    """A row's products with the matrices that its `ids` name, side by side."""

    x: Value  # with a part for each id, or one for all
    ids: Value
    matrices: tuple[tuple[Part, ...], ...]
    # Fused, as in Linear
    activation: Activation = "identity"
    gated: bool = False


@_node
class ClampedGate(Value):
    gate: Value
    up: Value
    clamp: Clamp


@_node
class Combine(Value):
    """`plus + (the weighted sum of the parts of x) * scale`."""

    x: Value
    weights: Value
    # Fused
    scale: float = 1.0
    plus: Value | None = None


@_node
class Recurrence(Value):
    """Carries a state from each position to the next."""

    cache: Cache

    @property
    def state_size(self) -> int:
        raise NotImplementedError


@_node
class Conv(Recurrence):
    """A causal convolution of each column by itself. The parts' weights are [columns, 1, taps]."""

    x: Value
    parts: tuple[Part, ...]
    activation: Activation

    @property
    def state_size(self) -> int:
        return (self.parts[0].weight.shape[-1] - 1) * self.width


@_node
class HeadRecurrence(Recurrence):
    """The selective scan, or without `skips` the gated delta rule."""

    qkv: Value
    gates: Value
    log_rates: Part
    step_biases: Part
    skips: Part | None
    heads: StateHeads
    groups: int  # of value heads, which ranks keep whole

    @property
    def state_size(self) -> int:
        return self.heads.state_size


@_node
class Gather(Value):
    """Whole rows, of which each rank has computed one range."""

    x: Value
    ranges: tuple[Range, ...]
    start: int  # of this rank's


@_node
class TakeColumns(Value):
    """Many ranges of `x`, side by side."""

    x: Value
    ranges: tuple[Range, ...]


@_node
class AddLowRank(Value):
    """`base`, which is `x @ parts.T + bias`, with the update of each row's adapter added."""

    base: Value
    x: Value
    parts: tuple[Part, ...]


@_node
class EmbedFactors(Value):
    """For each adapter slot, side by side: the token's column of the A that adapts `table`."""

    table: Weight
    ids: AnyIds


@_node
class OwnFactors(Value):
    """The part of `x`, an EmbedFactors, that belongs to each row's adapter slot."""

    x: Value


@_node
class AddLowRankEmbedding(Value):
    """`base`, which are rows of `table`, with the update of each row's adapter added."""

    base: Value
    factors: Value
    table: Weight


@_node
class TakePart(Value):
    """The part of `x` that each row's id falls in, such as that of the rank that holds a token."""

    x: Value
    ids: AnyIds
    ids_per_part: int


@_node
class TakeWanted(Value):
    x: Value
    wanted_rows_only: bool = True


def nodes_of(*outputs: Value) -> list[Value]:
    """Returns all the nodes that the outputs are made from, each after its inputs."""
    done: dict[Value, None] = {}
    stack = list(outputs)
    while stack:
        node = stack[-1]
        if missing := [x for x in node.inputs if x not in done]:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return list(done)


def weights_in(setting: object) -> Iterator[Weight]:
    if isinstance(setting, Weight):
        yield setting
    elif isinstance(setting, tuple):
        for inner in setting:
            yield from weights_in(inner)


def count_uses(nodes: list[Value]) -> Counter[Value]:
    return Counter(x for node in nodes for x in node.inputs)


def rewrite(output: Value, rule: Callable[[Value, Counter[Value]], Value]) -> Value:
    """Rebuilds a graph, inputs first. `rule` gets each node, and how often each value is used."""
    nodes = nodes_of(output)
    uses = count_uses(nodes)
    new: dict[Value, Value] = {}
    for node in nodes:
        new[node] = rule(node.with_inputs(new.__getitem__), uses)
        uses[new[node]] += uses[node]
    return new[output]
