"""Notes of the distinct op calls that a warm-up makes, which the start-up check then tries."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import cache, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch

from samebit.kernels.triton.language import Kernel

P = ParamSpec("P")

# The matrices among an op's buffers that do not have a row for each row of the step.
PARAMETERS = ("taps", "position_bias")


class Call(NamedTuple):
    op: str
    arguments: dict[str, Any]
    num_rows: int  # the bucket that it was launched for


class Notes:
    def __init__(self) -> None:
        # The largest call seen, keyed by the op's shapes and settings, and then by its launches.
        self.calls: dict[Hashable, dict[Hashable, Call]] = {}
        self._launches: list[Hashable] = []
        self._stores: dict[int, dict[str, Any]] = {}

    def launched(self, kernel: Kernel, options: Mapping[str, Any]) -> None:
        self._launches.append((kernel.__name__, tuple(options.items())))

    def called(self, op: str, arguments: dict[str, Any]) -> None:
        launches, self._launches = tuple(self._launches), []
        # A cache's layout is private, so it is written and read in one trial.
        if op == "store_kv":
            self._stores[id(arguments["cache"])] = arguments
            return
        if op == "attention":
            arguments["store_kv"] = self._stores[id(arguments["cache"])]
        rows = arguments["batch"].rows if "batch" in arguments else arguments["rows"]
        height = len(next(iter(arguments.values())))
        if launches:
            calls = self.calls.setdefault((op, _describe(arguments)), {})
            calls[launches] = Call(op, arguments, min(rows.bucket, height) if rows else height)

    def forget_launches(self) -> None:
        self._launches = []


def noted(op: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Any, P], None]:
    """Marks an op of the forward pass, whose calls go into the launcher's notes if it has any."""

    @wraps(op)
    def run(launcher: Any, /, *args: P.args, **options: P.kwargs) -> None:
        if (notes := launcher.notes) is None:
            op(launcher, *args, **options)
            return
        notes.forget_launches()
        op(launcher, *args, **options)
        given = dict(zip(_names(op)[1:], args, strict=False)) | options
        notes.called(
            op.__name__, given if "batch" in given else {**given, "rows": given.get("rows")}
        )

    return run


@cache
def _names(op: Callable[..., None]) -> tuple[str, ...]:
    return tuple(inspect.signature(op).parameters)


def _describe(x: Any, name: str = "") -> Hashable:
    """Returns what a call's binaries and its trial can depend on, but for the number of rows."""
    if isinstance(x, dict):
        return tuple((k, _describe(v, k)) for k, v in x.items() if k not in ("rows", "batch"))
    if isinstance(x, torch.Tensor):
        is_whole = name in PARAMETERS or (x.ndim == 1 and x.is_floating_point())
        return str(x.dtype), tuple(x.shape[not is_whole :]), x.stride(), x.data_ptr() % 16
    if name == "format" and x is not None:
        return x.name  # type: ignore[no-any-return]
    if name == "matrices":
        return len(x), _describe(x[0]), any(getattr(m, "column_order", None) is not None for m in x)
    if dataclasses.is_dataclass(x):
        return _describe(vars(x))
    return x  # type: ignore[no-any-return]
