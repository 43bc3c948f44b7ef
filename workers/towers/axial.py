"""The rotary of a tower: half of a head's pairs turn by a patch's row, and half by its column."""

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.rotary import Rotary, RotaryTable
from samebit.workers.models.config import Config, parse, require
from samebit.workers.models.rope import rope_settings
from samebit.workers.protocol import CheckpointError

_SOURCE = "config.json's vision_config"


def read_axial(vision_config: Config, head_dim: float) -> Rotary:
    if head_dim % 4:
        raise CheckpointError(f"{_SOURCE}: a head has {head_dim:g} elements, no multiple of 4")
    given = rope_settings(vision_config) or {}
    if given["rope_type"] != "default":
        require(given, _SOURCE, rope_type="axial")
    theta = given.get("rope_theta") or vision_config.get("rope_theta")
    return parse({"rope_theta": theta} if theta else {}, Rotary, _SOURCE)


def axial_angles(
    table: RotaryTable, places: tuple[HostArray, HostArray], pairs: tuple[slice, slice]
) -> HostArray:
    """Returns each patch's cosines, then its sines. `pairs` pick the table's for each axis."""
    by_place = table.rows(0, int(np.max(places)) + 1).reshape(-1, 2, table.width // 2)
    by_axis = [by_place[:, :, own][place] for place, own in zip(places, pairs, strict=True)]
    return np.concatenate(by_axis, axis=2)
