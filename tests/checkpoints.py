"""The real models that tests use, and tiny random ones saved by transformers."""

import itertools
import json
import shutil
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
NER = "dslim/bert-base-NER"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
XLMR = "FacebookAI/xlm-roberta-base"

VOCAB_SIZE = 384
BOS, PAD, EOS = 0, 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|system|>{{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# Widths that no tile size divides, and head counts that few tensor-parallel sizes do.
_SIZES = dict(hidden_size=72, num_hidden_layers=2, num_attention_heads=6, intermediate_size=136)
_DECODER = dict(_SIZES, num_key_value_heads=2, max_position_embeddings=1024)
_ENCODER = dict(_SIZES, max_position_embeddings=130)
_ALTERNATING = dict(sliding_window=20, layer_types=["sliding_attention", "full_attention"])
_GEMMA = dict(_DECODER, **_ALTERNATING, head_dim=16, rms_norm_eps=1e-3)
_TWO_ROPES = dict(
    full_attention=dict(rope_type="linear", rope_theta=5e4, factor=2.0),
    sliding_attention=dict(rope_type="default", rope_theta=300.0),
)
_GRANITE = dict(
    _DECODER,
    embedding_multiplier=3.0,
    attention_multiplier=0.2,
    residual_multiplier=0.4,
    logits_scaling=1.5,
)
_EXPERTS = dict(num_local_experts=6, num_experts_per_tok=2)
_YARN = dict(rope_type="yarn", rope_theta=2e4, factor=32.0, original_max_position_embeddings=32)
_QWEN3_5 = dict(
    _DECODER,
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=12,
    linear_value_head_dim=20,
    rope_parameters=dict(rope_type="default", rope_theta=5e3, partial_rotary_factor=0.5),
)
_GROUPED_EXPERTS = dict(
    n_routed_experts=12,
    n_group=3,
    topk_group=2,
    num_experts_per_tok=3,
    moe_intermediate_size=24,
    first_k_dense_replace=1,
)
_LATENT = dict(
    _DECODER,
    **_GROUPED_EXPERTS,
    num_key_value_heads=6,
    q_lora_rank=44,
    kv_lora_rank=38,
    qk_nope_head_dim=10,
    qk_rope_head_dim=8,
    v_head_dim=14,
    n_shared_experts=2,
    attention_bias=True,
    rms_norm_eps=1e-3,
)
_QWEN_EXPERTS = dict(
    num_experts=7,
    num_experts_per_tok=3,
    moe_intermediate_size=40,
    shared_expert_intermediate_size=56,
)
# A row for each family: its config, under its `model_type` unless the row names one.
DECODERS = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": dict(_DECODER, head_dim=16),
    "mistral": dict(_DECODER, sliding_window=24),
    "gpt2": dict(n_embd=72, n_layer=2, n_head=6, n_positions=1024),
    "ministral3": dict(
        _DECODER,
        head_dim=16,
        sliding_window=40,
        rope_parameters=dict(_YARN, mscale=1.2, mscale_all_dim=0.7, llama_4_scaling_beta=0.3),
    ),
    "gemma2": dict(
        _GEMMA, query_pre_attn_scalar=10, attn_logit_softcapping=4.0, final_logit_softcapping=3.0
    ),
    "gemma3_text": dict(_GEMMA, query_pre_attn_scalar=40, rope_parameters=_TWO_ROPES),
    "gemma4_text": dict(
        _GEMMA,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        attention_k_eq_v=True,
        global_head_dim=32,
        num_global_key_value_heads=1,
        vocab_size_per_layer_input=VOCAB_SIZE,
        hidden_size_per_layer_input=20,
        final_logit_softcapping=5.0,
    ),
    "gemma4_unified_text": dict(
        _GEMMA, attention_k_eq_v=True, global_head_dim=32, num_global_key_value_heads=1
    ),
    "phi3": dict(
        _DECODER,
        sliding_window=30,
        original_max_position_embeddings=256,
        rope_parameters=dict(
            rope_type="longrope",
            rope_theta=3e3,
            partial_rotary_factor=0.5,
            short_factor=[1.0, 1.3, 2.0],
            long_factor=[1.5, 4.0, 9.0],
        ),
    ),
    "granite": dict(_GRANITE, attention_bias=True, mlp_bias=True),
    "granitemoehybrid": dict(
        _GRANITE,
        layer_types=["attention"] * 2,
        num_local_experts=0,
        shared_intermediate_size=104,
        position_embedding_type="rope",
        mamba_n_heads=4,
        tie_word_embeddings=True,
    ),
    "cohere": dict(_DECODER, logit_scale=0.7, layer_norm_eps=1e-3, attention_bias=True),
    "olmo2": dict(_DECODER, attention_bias=True),
    "olmo3": dict(_DECODER, **_ALTERNATING, rope_parameters=dict(_TWO_ROPES, full_attention=_YARN)),
    "smollm3": dict(_DECODER, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=20),
    "deepseek_v3": dict(_LATENT, rope_parameters=dict(_YARN, mscale=1.2, mscale_all_dim=0.7)),
    "glm4_moe_lite": dict(_LATENT, mlp_layer_types=["sparse", "dense"]),
    "mistral4": dict(
        _LATENT,
        rope_parameters=dict(_YARN, mscale=1.2, mscale_all_dim=0.7, llama_4_scaling_beta=0.3),
    ),
    "glm4_moe": dict(
        _DECODER,
        **_GROUPED_EXPERTS,
        head_dim=16,
        use_qk_norm=True,
        attention_bias=True,
        norm_topk_prob=False,
    ),
    "gpt_oss": dict(
        _DECODER,
        **_EXPERTS,
        head_dim=16,
        sliding_window=20,
        swiglu_limit=1.5,
        rope_parameters=dict(_YARN, truncate=False),
    ),
    "mixtral": dict(_DECODER, **_EXPERTS, sliding_window=24),
    "granitemoe": dict(_GRANITE, num_local_experts=5, num_experts_per_tok=3, attention_bias=True),
    "granitemoeshared": dict(_GRANITE, **_EXPERTS, shared_intermediate_size=40),
    "qwen3_moe": dict(
        _DECODER,
        head_dim=16,
        num_experts=9,
        num_experts_per_tok=4,
        moe_intermediate_size=40,
        decoder_sparse_step=2,
    ),
    "gemma4_moe": dict(
        _GEMMA,
        model_type="gemma4_text",
        global_head_dim=32,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=40,
    ),
    "lfm2": dict(
        _DECODER,
        num_hidden_layers=3,
        full_attn_idxs=[1],
        conv_bias=True,
        conv_L_cache=4,
        block_multiple_of=8,
        block_ffn_dim_multiplier=1.1,
        norm_eps=1e-3,
    ),
    "qwen3_5_text": dict(_QWEN3_5, attention_bias=True),
    "qwen3_5_moe_text": dict(
        _QWEN3_5,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_value_heads=2,
        linear_conv_kernel_dim=3,
        **_QWEN_EXPERTS,
    ),
    "qwen3_next": dict(
        _QWEN3_5,
        **_QWEN_EXPERTS,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        norm_topk_prob=False,
    ),
    "qwen2_moe": dict(
        _DECODER, **_QWEN_EXPERTS, mlp_only_layers=[0], use_sliding_window=True, sliding_window=20
    ),
    "olmoe": dict(_DECODER, num_experts=6, num_experts_per_tok=2, attention_bias=True),
    "lfm2_moe": dict(
        _DECODER,
        layer_types=["conv", "full_attention"],
        num_dense_layers=1,
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=40,
        routed_scaling_factor=1.5,
    ),
    "lfm3": dict(
        _DECODER,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "conv", "full_attention"],
        head_dim=16,
        sliding_window=20,
        attention_bias=True,
        norm_eps=1e-3,
    ),
    "granite_mamba": dict(
        _GRANITE,
        **_EXPERTS,
        model_type="granitemoehybrid",
        layer_types=["mamba", "attention"],
        intermediate_size=40,
        shared_intermediate_size=56,
        mamba_n_heads=4,
        mamba_d_state=12,
        mamba_proj_bias=True,
    ),
    "nemotron_h": dict(
        _DECODER,
        **_GROUPED_EXPERTS,
        num_hidden_layers=4,
        hybrid_override_pattern="ME*-",
        head_dim=16,
        mamba_num_heads=6,
        mamba_head_dim=20,
        n_groups=2,
        ssm_state_size=12,
        conv_kernel=3,
        moe_shared_expert_intermediate_size=56,
        moe_latent_size=40,
        routed_scaling_factor=0.5,
        mlp_bias=True,
        layer_norm_epsilon=1e-3,
    ),
}
ENCODERS = {
    "bert": _ENCODER,
    "distilbert": dict(dim=72, n_layers=2, n_heads=6, hidden_dim=136, max_position_embeddings=130),
    "roberta": dict(_ENCODER, type_vocab_size=1),
    "xlm-roberta": dict(_ENCODER, type_vocab_size=1),
    "mpnet": dict(_ENCODER, layer_norm_eps=1e-3),
    "modernbert": dict(
        _ENCODER,
        local_attention=16,
        global_attn_every_n_layers=2,
        rope_parameters=_TWO_ROPES,
        norm_bias=True,
        attention_bias=True,
        classifier_pooling="mean",
    ),
    "nomic_bert": dict(_ENCODER, rope_parameters=dict(rope_type="default", rope_theta=500.0)),
    "embeddinggemma": dict(
        _GEMMA,
        model_type="gemma3_text",
        max_position_embeddings=130,
        use_bidirectional_attention=True,
    ),
}


class TowerRow(NamedTuple):
    """A model with a tower: see `save_tiny`. Its tiles should have some tens of tokens."""

    text: str  # the text model's row
    config: dict  # the wrapper's, under its `model_type` unless this names one
    processor: str  # what transformers' classes start with
    image_processor: dict
    tokens: list  # special ones: the placeholder first. Their ids count from VOCAB_SIZE.
    image: str  # what a chat template writes for an image
    processor_settings: dict = {}  # noqa: RUF012
    text_config: dict = {}  # noqa: RUF012
    token_names: dict = {}  # noqa: RUF012 (attributes of the tokenizer that the processor reads)
    least_rows: int = 0  # of a step, if an image's tokens see each other


_SIGLIP = dict(hidden_size=40, num_hidden_layers=2, num_attention_heads=4, intermediate_size=56)
_PIXELS = dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.25, 0.2])
_AXIAL = dict(rope_type="axial", rope_theta=50.0)
_QWEN_VISION = dict(
    depth=3,
    hidden_size=32,
    intermediate_size=56,
    num_heads=4,
    patch_size=4,
    spatial_merge_size=3,
    temporal_patch_size=3,
    out_hidden_size=72,
    rope_parameters=_AXIAL,
)


def _qwen(text, model_type, vision, sections, processor="Qwen3VL", **text_config):
    sizes = dict(patch_size=4, merge_size=3, temporal_patch_size=3)
    rope = DECODERS[text].get("rope_parameters", dict(rope_type="default", rope_theta=70.0))
    text_config["rope_parameters"] = dict(rope, mrope_section=sections)
    return TowerRow(
        text,
        dict(vision_config=_QWEN_VISION | vision, image_token_id=VOCAB_SIZE),
        processor,
        dict(_PIXELS, **sizes, size=dict(shortest_edge=1500, longest_edge=3900), resample=2),
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        text_config=dict(text_config, model_type=model_type),
    )


def _gemma4(text, least_rows, config, side=3, pooling=2, **text_config):
    names = dict(image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>")
    names |= dict(audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
    return TowerRow(
        text,
        dict(config, image_token_id=VOCAB_SIZE),
        "Gemma4",
        dict(patch_size=side, pooling_kernel_size=pooling, max_soft_tokens=70, resample=2),
        [*names.values(), "<|video|>"],
        "<|image|>",
        text_config=text_config,
        token_names=names,
        least_rows=least_rows,
    )


_POOLED = dict(patch_size=3, pooling_kernel_size=2, rms_norm_eps=1e-3)
_GEMMA4 = dict(_SIGLIP, **_POOLED, head_dim=12, num_key_value_heads=2, position_embedding_size=150)
_GEMMA3_TOKENS = dict(
    image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
)
_TABLE = dict(num_position_embeddings=25, hidden_act="silu")
TOWERS = {
    "idefics3": TowerRow(
        "llama",
        dict(
            vision_config=dict(_SIGLIP, image_size=48, patch_size=4, layer_norm_eps=1e-3),
            scale_factor=3,
            image_token_id=VOCAB_SIZE,
        ),
        "Idefics3",
        dict(_PIXELS, size={"longest_edge": 90}, max_image_size={"longest_edge": 48}, resample=3),
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "<image>",
        processor_settings=dict(image_seq_len=16),
    ),
    "mistral3": TowerRow(
        "ministral3",
        dict(
            vision_config=dict(
                _SIGLIP, hidden_size=48, patch_size=4, hidden_act="silu", rope_parameters=_AXIAL
            ),
            spatial_merge_size=3,
            multimodal_projector_bias=True,
            projector_hidden_act="relu",
            image_token_index=VOCAB_SIZE,
            tie_word_embeddings=False,
        ),
        "Pixtral",
        dict(_PIXELS, size={"longest_edge": 96}, resample=2),
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        processor_settings=dict(patch_size=4, spatial_merge_size=3),
        text_config=dict(rms_norm_eps=1e-2),
    ),
    "qwen2_5_vl": _qwen(
        "qwen2",
        "qwen2_5_vl_text",
        dict(window_size=40, fullatt_block_indexes=[1], hidden_act="gelu"),
        [1, 2, 3],
        "Qwen2_5_VL",
    ),
    "qwen3_vl": _qwen(
        "qwen3", "qwen3_vl_text", dict(_TABLE, deepstack_visual_indexes=[1, 0]), [5, 2, 1]
    ),
    "qwen3_vl_moe": _qwen(
        "qwen3_moe", "qwen3_vl_moe_text", dict(_TABLE, deepstack_visual_indexes=[2]), [3, 3, 2]
    ),
    "qwen3_5": _qwen("qwen3_5_text", "qwen3_5_text", _TABLE, [2, 1, 1]),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text", "qwen3_5_moe_text", _TABLE, [3, 1, 0]),
    "gemma3": TowerRow(
        "gemma3_text",
        dict(
            vision_config=dict(_SIGLIP, image_size=40, patch_size=4, layer_norm_eps=1e-3),
            mm_tokens_per_image=25,
            image_token_index=VOCAB_SIZE,
        ),
        "Gemma3",
        dict(_PIXELS, size=dict(height=40, width=40), resample=3),
        list(_GEMMA3_TOKENS.values()),
        "<start_of_image>",
        processor_settings=dict(image_seq_length=25),
        token_names=_GEMMA3_TOKENS,
        least_rows=25,
    ),
    "gemma4": _gemma4(
        "gemma4_text",
        0,
        dict(vision_config=dict(_GEMMA4, use_clipped_linears=True, rope_parameters=_AXIAL)),
        vocab_size_per_layer_input=VOCAB_SIZE + 7,
    ),
    "gemma4_large": _gemma4(
        "gemma4_moe",
        70,
        dict(model_type="gemma4", vision_config=dict(_GEMMA4, standardize=True)),
        use_bidirectional_attention="vision",
    ),
    # Its own processor needs torchvision. Gemma 4's gives the same, with a token for each patch.
    "gemma4_unified": _gemma4(
        "gemma4_unified_text",
        70,
        dict(
            vision_config=dict(_POOLED, mm_embed_dim=72, output_proj_dims=72, mm_posemb_size=75),
            audio_config=dict(audio_embed_dim=8),
        ),
        side=6,
        pooling=1,
    ),
}


def save_tiny(
    folder, family="llama", dtype="float32", *, head=None, seed=0, max_shard_size="1GB", **config
):
    """Save a random model and a tokenizer, and return the folder's path.

    `head` ends the name of an Auto class: "ForCausalLM" is a decoder's default, "" (the bare
    model) an encoder's. Other keywords go to the model's config.
    """
    import torch
    import transformers

    is_encoder = family in ENCODERS
    if tower := TOWERS.get(family):
        sizes = dict(vocab_size=VOCAB_SIZE + len(tower.tokens))
        text = _settings(tower.text, tower.text_config | config.get("text_config", {}) | sizes)
        settings = {"model_type": family} | deepcopy(tower.config | config) | {"text_config": text}
        head = "ForImageTextToText"
    else:
        settings = _settings(family, config)
    if head is None:
        head = "" if is_encoder else "ForCausalLM"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        parsed = transformers.AutoConfig.for_model(**settings)
        model = auto_class(head, parsed).from_config(parsed)
        # Fresh models have zero biases and unit norms, which would hide a loader that drops them.
        learned = ("layer_scalar", "correction_bias", "expert_bias", "std_bias", "std_scale")
        buffers = [pair for pair in model.named_buffers() if pair[0].endswith(learned)]
        for name, parameter in [*model.named_parameters(), *buffers]:
            is_scale = parameter.ndim == 1 and name.endswith(("weight", "layer_scalar", "scale"))
            parameter.normal_(mean=1.0 if is_scale else 0.0, std=0.15)
            if name.endswith("dt_bias"):
                parameter -= torch.arange(len(parameter))  # heads that remember for longer
        for name, bound in model.named_buffers():
            if name.endswith(("put_min", "put_max")):
                bound.uniform_(0.8, 2).mul_(1 if name.endswith("max") else -1)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    if tower:
        processor_of(family).save_pretrained(folder)
    else:
        _tiny_tokenizer(is_encoder, with_segments=family == "bert").save_pretrained(folder)
    return str(folder)


def _settings(family, changes):
    ids = dict(vocab_size=VOCAB_SIZE, bos_token_id=BOS, pad_token_id=PAD, eos_token_id=EOS)
    row = deepcopy((DECODERS | ENCODERS)[family] | changes)  # transformers edits it
    return {"model_type": family} | ids | row


def processor_of(family):
    """The oracle for a tower's ids and pixels: transformers' processor, on Pillow."""
    import transformers

    row, tokenizer = TOWERS[family], _tiny_tokenizer(False, False)
    tokenizer.add_tokens(row.tokens, special_tokens=True)
    tokenizer._set_model_specific_special_tokens(dict(row.token_names))
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else image }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    template = CHAT_TEMPLATE.replace("{{ m.content }}", content.replace("image", repr(row.image)))
    prefix = "Qwen2VL" if row.processor.startswith("Qwen") else row.processor
    images = getattr(transformers, f"{prefix}ImageProcessorPil")(**deepcopy(row.image_processor))
    processor = _processor_class(row.processor)
    parts = dict(image_processor=images, tokenizer=tokenizer)
    parts |= dict.fromkeys(set(processor.get_attributes()) - set(parts))
    whole = processor(**parts, chat_template=template, **row.processor_settings)
    type(whole).get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])
    return whole


def _processor_class(prefix):
    """Returns transformers' class, in a form that needs no torchvision."""
    import transformers

    if prefix == "Pixtral":  # it imports one function, which the module for Pillow has too
        package = "transformers.models.pixtral"
        twin = import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{package}.image_processing_pixtral", twin)
        processor = import_module(f"{package}.processing_pixtral").PixtralProcessor
    else:
        processor = getattr(transformers, f"{prefix}Processor")
    unchecked = {"check_argument_for_proper_class": lambda *_: None}  # video and audio are None
    return type(processor.__name__, (processor,), unchecked)


def auto_class(head, config):
    """Returns the Auto class for a head. transformers leaves Mistral 4 out of one of its tables."""
    import transformers

    if config.model_type == "mistral4":
        table = transformers.AutoModelForCausalLM._model_mapping
        table._extra_content[type(config)] = transformers.Mistral4ForCausalLM
    return getattr(transformers, f"AutoModel{head}")


def edited(folder, copy, name="config.json", *, without=(), **changes):
    """A copy of a checkpoint, with some keys of one JSON file changed or removed."""
    path = Path(shutil.copytree(folder, copy), name)
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))
    return str(copy)


def tensors_of(folder):
    from safetensors.torch import load_file

    return load_file(Path(folder, "model.safetensors"))


def with_tensors(folder, copy, change, **settings):
    """A copy of a checkpoint, whose dict of tensors `change` has edited in place."""
    from safetensors.torch import save_file

    change(tensors := tensors_of(folder))
    save_file(tensors, Path(edited(folder, copy, **settings), "model.safetensors"))
    return copy


def model_of(folder, head="ForCausalLM", dtype="float32"):
    """The oracle: transformers' own model, with its plainest attention and no gradients."""
    import transformers

    auto = getattr(transformers, f"AutoModel{head}")
    model = auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return model.requires_grad_(False)


def _tiny_tokenizer(is_encoder, with_segments):
    """Byte-level BPE: the special tokens, all 256 bytes, then pairs of common letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = list(itertools.product("Ġetaoinshrdl", "etaoinshrdl"))[: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if is_encoder else "<s> $A",
        pair="<s> $A </s> $B:1 </s>:1" if with_segments else "<s> $A </s> $B </s>",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    segments = ["token_type_ids"] if with_segments else []
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", *segments, "attention_mask"],
        chat_template=None if is_encoder else CHAT_TEMPLATE,
    )
