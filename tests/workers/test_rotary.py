import hashlib

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from samebit.kernels.rotary import Rotary, RotaryTable

SCALINGS = [
    dict(rope_type="default", rope_theta=1e5),
    dict(rope_type="linear", rope_theta=1e4, factor=3.0),
    dict(
        rope_type="llama3",
        rope_theta=5e5,
        factor=32.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    ),
    dict(rope_type="yarn", rope_theta=1e6, factor=4.0, original_max_position_embeddings=32768),
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_angles_are_those_of_transformers(scaling):
    config = LlamaConfig(
        head_dim=128, max_position_embeddings=131072, rope_parameters=dict(scaling)
    )
    table = RotaryTable(Rotary(**scaling), 128)
    positions = torch.arange(4096)
    cosines, sines = LlamaRotaryEmbedding(config)(torch.zeros(1), positions[None])
    error = np.abs(
        table.rows(0, 4096) - torch.cat([cosines[0, :, :64], sines[0, :, :64]], 1).numpy()
    )
    # torch's power may be one unit off in a frequency, which grows with the position.
    assert (error.max(axis=1) <= 3e-7 * (1 + positions.numpy())).all()
    assert np.median(error) < 1e-7


def test_far_positions_are_rounded_from_the_exact_cosine_and_sine():
    positions = np.arange(2**22, 2**22 + 5000)
    table = RotaryTable(Rotary(), width=2).rows(positions[0], positions[-1] + 1)  # angle = position
    exact = np.stack([np.cos(positions), np.sin(positions)], axis=1)
    np.testing.assert_allclose(table, exact, rtol=2**-24 * 1.001, atol=0)


def test_the_bits_are_the_same_on_every_machine_and_in_any_pieces():
    digest = hashlib.sha256()
    for scaling in SCALINGS:
        table = RotaryTable(Rotary(**scaling), 64)
        whole = table.rows(130_000, 130_100)
        assert whole[37:38].tobytes() == table.rows(130_037, 130_038).tobytes()
        digest.update(whole.tobytes())
    assert digest.hexdigest()[:16] == "95ab162cbdd52f54"
