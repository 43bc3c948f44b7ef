"""Tables by position, such as rotary angles, with the same bits on every machine.

A maths library's `pow`, `log`, `sin` and `cos` differ from host to host, so only decimal arithmetic
and IEEE's basic operations are used. Frequencies and angles are rounded to float32 where
transformers rounds them: a model was trained with those angles, not with the exact ones.
"""

import math
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cached_property
from typing import Annotated, Literal, Protocol

import numpy as np
from msgspec import Meta, Struct

from samebit.kernels.dtypes import HostArray

# Pi / 2 in three parts. The first two are short, so their products with a count of turns are exact.
_HALF_PI_PARTS = (
    float.fromhex("0x1.921fb5p+0"),
    float.fromhex("0x1.110b46p-26"),
    float.fromhex("0x1.1a62633145c07p-54"),
)
_SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(9))
_COSINE_SERIES = tuple((-1) ** n / math.factorial(2 * n) for n in range(9))
_DECIMAL_DIGITS = 40
_Positive = Annotated[float, Meta(gt=0, lt=1e38)]
_Finite = Annotated[float, Meta(gt=-1e38, lt=1e38)]


class PositionTable(Protocol):
    """Computes any range of positions. Tables with the same contents are equal."""

    @property
    def width(self) -> int: ...

    def rows(self, start: int, stop: int) -> HostArray:
        """Returns those positions' rows, as float32 [stop - start, width]."""


class Rotary(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields have the names that `rope_parameters` gives them in a model's config."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    rope_theta: Annotated[float, Meta(gt=1, lt=1e38)] = 10_000.0
    factor: _Positive = 1.0
    original_max_position_embeddings: Annotated[int, Meta(gt=0)] = 1
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    # llama3
    low_freq_factor: _Finite = 1.0
    high_freq_factor: _Finite = 4.0
    # yarn
    attention_factor: _Finite | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    # longrope: `short_factor` or `long_factor`, whichever the context length chose
    factors: tuple[_Positive, ...] = ()

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")


@dataclass(frozen=True)
class RotaryTable:
    """Cosines, then sines."""

    rotary: Rotary
    width: int

    @cached_property
    def frequencies(self) -> HostArray:
        """The radians that each pair turns by, from one position to the next."""
        return _frequencies(self.rotary, self.width)

    def rows(self, start: int, stop: int) -> HostArray:
        return self.at(np.arange(start, stop)[:, None])

    def at(self, positions: HostArray) -> HostArray:
        """Returns a row for each row of `positions`, which has one in all or one a pair."""
        angles = positions.astype(np.float32) * self.frequencies
        table = np.concatenate(_cosine_and_sine(angles.astype(np.float64)), axis=1)
        return table.astype(np.float32) * np.float32(_amplitude(self.rotary))


@dataclass(frozen=True)
class QueryScaleTable:
    """`1 + beta * log(1 + position // period)`, which sharpens attention in a long context."""

    beta: float
    period: int
    width: int = 1

    def rows(self, start: int, stop: int) -> HostArray:
        periods, index = np.unique(np.arange(start, stop) // self.period, return_inverse=True)
        scales = [[1 + self.beta * _log(1.0 + count)] for count in periods.tolist()]
        return np.array(scales, np.float32)[index]


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * _log(max(factor, 1.0)) + 1.0


def _frequencies(rotary: Rotary, head_dim: int) -> HostArray:
    context = Context(prec=_DECIMAL_DIGITS)
    base = Decimal.from_float(float(np.float32(rotary.rope_theta)))
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    powers = [float(context.power(base, Decimal.from_float(x))) for x in exponents.tolist()]
    periods = np.array(powers, dtype=np.float32)
    plain: HostArray = 1 / periods
    match rotary.rope_type:
        case "default":
            return plain
        case "linear":
            return plain / rotary.factor
        case "proportional":
            is_turned = np.arange(len(plain)) < rotary.partial_rotary_factor * head_dim // 2
            return np.where(is_turned, plain / rotary.factor, np.float32(0))
        case "longrope":
            return 1 / (np.array(rotary.factors, np.float32) * periods)
        case "llama3":
            turns = rotary.original_max_position_embeddings / (2 * math.pi / plain)
            band = rotary.high_freq_factor - rotary.low_freq_factor
            kept = np.clip((turns - rotary.low_freq_factor) / band, 0, 1)
            blended: HostArray = (1 - kept) * plain / rotary.factor + kept * plain
        case "yarn":
            kept = 1 - _yarn_ramp(rotary, head_dim)
            blended = 1 / (rotary.factor * periods) * (1 - kept) + plain * kept
    return blended


def _yarn_ramp(rotary: Rotary, head_dim: int) -> HostArray:
    """Returns 0 for pairs that turn often within the original context, up to 1 for slow ones."""

    def pair_that_turns(times: float) -> float:
        period = rotary.original_max_position_embeddings / (times * 2 * math.pi)
        return head_dim * _log(period) / (2 * _log(rotary.rope_theta))

    low, high = pair_that_turns(rotary.beta_fast), pair_that_turns(rotary.beta_slow)
    if rotary.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / (high - low or 1e-3), 0, 1)


def _amplitude(rotary: Rotary) -> float:
    if rotary.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rotary.attention_factor is not None:
        return rotary.attention_factor
    if rotary.rope_type == "yarn":
        return yarn_amplitude(rotary.factor)
    stretch = _log(max(rotary.factor, 1.0)) / _log(max(rotary.original_max_position_embeddings, 2))
    return math.sqrt(1 + stretch)


def _log(x: float) -> float:
    return float(Context(prec=_DECIMAL_DIGITS).ln(Decimal.from_float(x)))


def _cosine_and_sine(angles: HostArray) -> tuple[HostArray, HostArray]:
    """Works in float64: takes out quarter turns, sums Taylor's series, and puts the turns back."""
    quarters = np.rint(angles * (2 / math.pi))
    for part in _HALF_PI_PARTS:
        angles = angles - quarters * part
    squares = angles * angles
    cosine, sine = _polynomial(_COSINE_SERIES, squares), angles * _polynomial(_SINE_SERIES, squares)
    quadrant = quarters.astype(np.int64) & 3
    return (
        np.choose(quadrant, (cosine, -sine, -cosine, sine)),
        np.choose(quadrant, (sine, cosine, -sine, -cosine)),
    )


def _polynomial(coefficients: tuple[float, ...], x: HostArray) -> HostArray:
    total = np.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total
