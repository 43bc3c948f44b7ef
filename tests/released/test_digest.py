"""The first families' fingerprints hash a hand-written list of settings, which must miss none."""

import pytest
from msgspec.structs import fields

from samebit.workers.models import FAMILIES, describe, open_checkpoint
from samebit.workers.models.description import FIRST_FAMILIES
from samebit.workers.models.digest import settings_digest
from tests.released.checkpoints import LAYERS, save

# Some fields have an effect only with windows, or under one of these heads.
_WINDOWS = dict(use_sliding_window=True, sliding_window=20, max_window_layers=1)
_HEADS = ["ForSequenceClassification", "ForTokenClassification"]
# The fields whose other value is not simply another number or truth value.
_CHANGES = {
    "rotary": dict(rope_theta=777.0),
    "layer_types": dict(layer_types=["full_attention"] * LAYERS),
}
# The fields that a family has and does not follow, as in transformers.
_UNUSED = {
    "llama": {"sliding_window", "layer_types"},
    "qwen2": {"attention_bias"},
    "distilbert": {"type_vocab_size", "layer_norm_eps"},
}


def digest(description):
    return settings_digest(description, "float32", "cpu", int8=False)


def other_value(value):
    if isinstance(value, bool):
        return not value
    return "relu" if isinstance(value, str) else 2 * value if value else 3


@pytest.mark.parametrize("family", sorted(FIRST_FAMILIES))
def test_every_field_of_a_first_family_changes_its_fingerprint(tmp_path, family):
    """A family that gains a field fails here, until `canonical_form` hashes that field."""
    save(tmp_path, family)
    missed = None
    for head in _HEADS:
        base = dict(_WINDOWS, architectures=[FAMILIES[family].class_prefix + head])
        described = describe(open_checkpoint(tmp_path, base))
        same = set()
        for field in fields(described.model):
            value = getattr(described.model, field.name)
            change = _CHANGES.get(field.name) or {field.encode_name: other_value(value)}
            if digest(describe(open_checkpoint(tmp_path, base | change))) == digest(described):
                same.add(field.name)
        missed = same if missed is None else missed & same
    assert missed == _UNUSED.get(family, set())
