"""One quantized layer: the checks on its tensors, and the matrix of blocks that they become."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import FloatType, HostArray
from samebit.workers.loading.packed.settings import Settings
from samebit.workers.loading.tensors import StoredTensor, Tensor, View, label, pieces
from samebit.workers.protocol import CheckpointError


class Layer:
    """The tensors of one module, by the last part of their names."""

    def __init__(self, name: str, parts: dict[str, StoredTensor], settings: Settings) -> None:
        self.name, self.unused, self.settings = name, parts, settings
        self.used: list[StoredTensor] = []
        # What decides how they are read, for the fingerprint.
        self.meaning = f"{settings.quant_method} {settings.zeros_are_less_one}"

    def take(self, part: str, *types: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        """Returns a part, which must have this `shape`, or else be a matrix."""
        if (tensor := self.unused.pop(part, None)) is None:
            raise CheckpointError(f"the checkpoint lacks {self.name}.{part}")
        if shape is None and len(tensor.shape) < 2 and set(tensor.shape) <= {1}:
            tensor = replace(tensor, shape=(1, 1))  # one number for the layer
        fits = tensor.shape == shape if shape else len(tensor.shape) == 2 and 0 not in tensor.shape
        if not fits or tensor.stored_type not in types:
            raise self.refuse(
                f"{part} is {tensor.stored_type} {list(tensor.shape)}, where "
                f"{' or '.join(types)} {list(shape) if shape else '[rows, columns]'} is needed"
            )
        self.used.append(tensor)
        return tensor

    def bits(self, num_words: int, num_codes: int) -> int:
        if 32 * num_words not in (4 * num_codes, 8 * num_codes):
            raise self.refuse(f"it has {32 * num_words / num_codes:g} bits a weight, not 4 or 8")
        return 32 * num_words // num_codes

    def refuse(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} cannot be read as {self.settings.quant_method}: {problem}"
        )


@dataclass(frozen=True)
class Rows:
    """Some rows of a layer, unpacked."""

    codes: Callable[[int, int], HostArray]  # uint8 [rows, columns], counted from the first row
    scales: HostArray  # [tiles, tiles], for the whole layer
    zeros: HostArray | int = 0  # likewise, and to be subtracted from the codes
    common: Mapping[str, float] = field(default_factory=dict)  # fields that all blocks share


def _fill(
    blocks: HostArray, format: str, codes: HostArray, scales: HostArray, zeros: HostArray
) -> None:
    if format.startswith(("INT4", "MXFP4", "NVFP4")):
        halves = codes.reshape(len(codes), -1, 2, 16)
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    elif format.startswith("INT8"):
        codes, zeros = (codes ^ 0x80).view(np.int8), zeros - 128
    blocks["codes"] = codes.reshape(blocks["codes"].shape)
    name = {"MXFP4": "exponent", "NVFP4_SCALED": "scales"}.get(format, "scale")
    blocks[name] = scales.reshape(blocks[name].shape)
    if format.startswith("INT"):
        blocks["zero"] = zeros


def join(
    layer: Layer,
    kind: str,
    shape: tuple[int, int],
    grid: tuple[int, ...],
    unpack: Callable[[int, int], Rows],
    groups: HostArray | None = None,
) -> Tensor:
    """Returns a layer as one tensor. `grid` is the scales' shape, `groups` each column's tile."""
    exact = (shape[0] // grid[0], shape[1] // grid[1])
    for tile in (*layer.settings.tiles(), exact):
        if 0 not in tile and (-(-shape[0] // tile[0]), -(-shape[1] // tile[1])) == grid:
            break
    else:
        raise layer.refuse(f"{list(grid)} scales do not tile a matrix of {list(shape)}")
    if kind.startswith("INT"):
        kind += "_32" if shape[1] % 128 or tile[1] % 128 else "_128"
    format = FORMATS[kind]
    span = format.group if kind == "NVFP4_SCALED" else format.weights  # of a scale in the blocks
    if shape[1] % format.weights or tile[1] % span:
        raise layer.refuse(
            f"{format.weights} does not divide its {shape[1]} columns, or {span} its groups of "
            f"{tile[1]}"
        )
    order = None
    if groups is not None and not np.array_equal(groups, plain := np.arange(shape[1]) // tile[1]):
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            raise layer.refuse(f"g_idx does not put {tile[1]} columns in each group")

    def read(start: int, stop: int, dtype: FloatType) -> HostArray:
        blocks = np.empty((stop - start, shape[1] // format.weights), format.dtype)
        rows = unpack(start, stop)
        zeros = np.broadcast_to(rows.zeros, rows.scales.shape).astype(np.int16)
        columns = np.arange(0, shape[1], span) // tile[1]
        for name, value in rows.common.items():
            blocks[name] = value
        for first, last in pieces(0, stop - start, shape[1]):
            codes = rows.codes(first, last) if order is None else rows.codes(first, last)[:, order]
            tiles = np.ix_(np.arange(start + first, start + last) // tile[0], columns)
            _fill(blocks[first:last], kind, codes, rows.scales[tiles], zeros[tiles])
        return blocks.view(np.uint8)

    def hashed(dtype: FloatType) -> Iterator[HostArray]:
        """Yields all that decides how the parts are read, and then the stored parts."""
        layout = [(part.stored_type, part.shape) for part in layer.used]
        yield label(f"{layer.meaning} {kind} {tile} {layout}")
        for part in layer.used:
            yield from (part.read_raw(*piece) for piece in part.pieces(0, part.shape[0]))

    return View(
        name=layer.used[0].name,
        shape=shape,
        stored_type=kind,
        column_order=order,
        rows_are_outputs=True,
        is_scattered=True,  # by GPTQ and AWQ
        compute=read,
        hashed=hashed,
    )
