"""What transformers saves after it has loaded a model, by each of its Auto classes, loads here."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from samebit.workers import towers
from samebit.workers.models import WRAPPERS
from tests.checkpoints import DECODERS, ENCODERS
from tests.workers.driver import Driver, outputs, token_ids

PROMPT = token_ids(12)
_CLASSIFIERS = ["ForSequenceClassification", "ForTokenClassification"]
DECODER_HEADS = ["", "ForCausalLM", "ForImageTextToText", "ForPreTraining", *_CLASSIFIERS]
ENCODER_HEADS = ["", "ForMaskedLM", "ForPreTraining", *_CLASSIFIERS]
_SMALL = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
_PIXTRAL = dict(_SMALL, model_type="pixtral", head_dim=8, image_size=8, patch_size=4)
_QWEN = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=72)
# By the text model: its wrapper, and the vision tower's settings.
TOWERS = {
    "gemma3_text": ("gemma3", dict(_SMALL, image_size=8, patch_size=4)),
    "gemma4_text": (
        "gemma4",
        dict(_SMALL, head_dim=8, num_key_value_heads=2, patch_size=4, position_embedding_size=8),
    ),
    "gemma4_unified_text": (
        "gemma4_unified",
        dict(patch_size=2, mm_embed_dim=16, mm_posemb_size=8, output_proj_dims=16),
    ),
    "mistral": ("mistral3", _PIXTRAL),
    "ministral3": ("mistral3", _PIXTRAL),
    "qwen3_5_text": ("qwen3_5", dict(_QWEN, patch_size=2, num_position_embeddings=4)),
    "qwen3_5_moe_text": ("qwen3_5_moe", dict(_QWEN, patch_size=2, num_position_embeddings=4)),
}


def assert_loads_after_each_class(source, heads, scratch):
    config, classes = transformers.AutoConfig.from_pretrained(source), set()
    for auto in (getattr(transformers, f"AutoModel{head}") for head in heads):
        own = auto._model_mapping.get(type(config), None)
        if own is None or own in classes:
            continue
        classes.add(own)
        model = auto.from_pretrained(source, attn_implementation="eager")
        model.save_pretrained(folder := scratch / auto.__name__)
        is_pretraining = heads is ENCODER_HEADS and "Classification" not in auto.__name__
        with torch.no_grad():
            run = model.base_model if is_pretraining else model
            theirs = run(input_ids=torch.tensor([PROMPT]), use_cache=False)[0][0].numpy()
        ours = outputs(folder, PROMPT)
        np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0, err_msg=auto.__name__)
    assert len(classes) > 1


@pytest.mark.parametrize("family", DECODERS | ENCODERS)
def test_a_family_gives_the_results_of_each_class_that_saved_it(tiny, tmp_path, family):
    heads = ENCODER_HEADS if family in ENCODERS else DECODER_HEADS
    assert_loads_after_each_class(tiny(family), heads, tmp_path)


def test_every_wrapper_has_a_row():
    assert {wrapper for wrapper, _ in TOWERS.values()} | set(towers.TOWERS) == set(WRAPPERS)


@pytest.mark.parametrize("family", TOWERS)
def test_a_model_with_a_tower_loads_its_text_model_however_it_is_saved(tiny, tmp_path, family):
    wrapper, vision = TOWERS[family]
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny(family))
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder := tmp_path / "whole")
    assert any("vis" in name for name in load_file(folder / "model.safetensors"))
    with Driver(folder) as wrapped, Driver(tiny(family)) as plain:
        assert wrapped.info.model.architecture.endswith("ForConditionalGeneration")
        assert wrapped.info.tensor_digests == plain.info.tensor_digests
        assert wrapped.info.settings_digest == plain.info.settings_digest
    assert_loads_after_each_class(folder, DECODER_HEADS, tmp_path)
