"""Gives each expert its own gate, up and down tensors, however a checkpoint has stacked them.

So the same weights have the same names and digests in every form in which they are saved.
"""

import re
from collections.abc import Iterator

from samebit.workers.loading.tensors import StoredTensor, Tensor, picked_rows, transposed
from samebit.workers.protocol import CheckpointError

_NAME = re.compile(
    r"(?P<base>.*\.experts)(\.(?P<expert>\d+))?\.(?P<projection>(gate|up|gate_up|down)_proj)"
    r"([._](?P<kind>weight|bias))?"
)


def split_experts(
    name: str, tensor: Tensor, interleaved: bool, width: int | None = None
) -> dict[str, Tensor]:
    """Returns each expert's tensors by name, or any other tensor as it is.

    If `interleaved`, gate and up take turns, and a stack is [experts, inputs, outputs]. With a
    `width`, that of an expert's input and output, a stack may be either way round.
    """
    if not (match := _NAME.fullmatch(name)):
        return {name: tensor}
    base, projection, kind = match["base"], match["projection"], match["kind"] or "weight"
    is_stacked = match["expert"] is None
    dimensions = is_stacked + (2 if kind == "weight" else 1)
    if len(tensor.shape) != dimensions or 0 in tensor.shape:
        raise CheckpointError(
            f"{tensor.name} has shape {list(tensor.shape)}, but needs {dimensions} dimensions, "
            "none of them empty"
        )
    experts = {match["expert"]: tensor}
    if is_stacked:
        axis = 1 if projection == "down_proj" else -1  # where the width usually is
        is_turned = interleaved or width not in (None, tensor.shape[axis])
        experts = dict(enumerate(_unstacked(tensor, is_turned and kind == "weight")))
    return {
        f"{base}.{expert}.{own}.{kind}": part
        for expert, whole in experts.items()
        for own, part in (
            _gate_and_up(whole, interleaved)
            if projection == "gate_up_proj"
            else {projection: whole}
        ).items()
    }


def _unstacked(stack: Tensor, is_transposed: bool) -> Iterator[Tensor]:
    assert isinstance(stack, StoredTensor), "only a matrix is put together from parts"
    for expert in range(stack.shape[0]):
        tensor = stack.entry(expert)
        yield transposed(tensor) if is_transposed and not tensor.rows_are_outputs else tensor


def _gate_and_up(both: Tensor, interleaved: bool) -> dict[str, Tensor]:
    height, is_odd = divmod(both.shape[0], 2)
    if is_odd:
        raise CheckpointError(f"{both.name} has {both.shape[0]} rows, so it is no gate and up")
    rows = range(2 * height)
    halves = (rows[::2], rows[1::2]) if interleaved else (rows[:height], rows[height:])
    return {
        name: picked_rows(both, half, f"the {name} of {both.name}")
        for name, half in zip(("gate_proj", "up_proj"), halves, strict=True)
    }
