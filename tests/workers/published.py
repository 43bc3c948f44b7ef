"""The settings of published checkpoints, spelled as their config.json files spell them.

Left out are special tokens' ids, dropout rates and the towers' own settings. LongRoPE's 48 factors
are stood in for by even steps between the published first and last.
"""

import numpy as np


def _layers(period, count):
    return [("sliding" if (i + 1) % period else "full") + "_attention" for i in range(count)]


def _delta_net(layers, value_heads):
    return dict(
        attention_bias=False,
        attn_output_gate=True,
        dtype="bfloat16",
        full_attention_interval=4,
        head_dim=256,
        hidden_act="silu",
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        linear_value_head_dim=128,
        mamba_ssm_dtype="float32",
        mlp_only_layers=[],
        mtp_num_hidden_layers=1,
        mtp_use_dedicated_embeddings=False,
        rms_norm_eps=1e-6,
        rope_parameters=dict(
            mrope_interleaved=True,
            mrope_section=[11, 11, 10],
            partial_rotary_factor=0.25,
            rope_theta=10000000,
            rope_type="default",
        ),
    )


def _sizes(hidden, mlp, layers, heads, kv_heads, vocabulary, positions):
    return dict(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        max_position_embeddings=positions,
    ) | ({"num_key_value_heads": kv_heads} if kv_heads else {})


def _longrope(short, long):
    short, long = (np.geomspace(*ends, 48).tolist() for ends in (short, long))
    return dict(type="longrope", short_factor=short, long_factor=long)


def _named(architecture, model_type, **settings):
    return dict(architectures=[architecture], model_type=model_type, **settings)


_LLAMA = dict(attention_bias=False, hidden_act="silu", torch_dtype="bfloat16")
_GEMMA = dict(
    attention_bias=False, head_dim=256, hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6
)
_GEMMA3 = dict(
    _GEMMA,
    attn_logit_softcapping=None,
    final_logit_softcapping=None,
    query_pre_attn_scalar=256,
    rope_local_base_freq=10000,
    rope_scaling=None,
    rope_theta=1000000,
    sliding_window=512,
)
_GEMMA4 = dict(
    _GEMMA,
    model_type="gemma4_text",
    enable_moe_block=False,
    expert_intermediate_size=None,
    final_logit_softcapping=30.0,
    global_head_dim=512,
    rope_parameters=dict(
        full_attention=dict(partial_rotary_factor=0.25, rope_theta=1e6, rope_type="proportional"),
        sliding_attention=dict(rope_theta=1e4, rope_type="default"),
    ),
    tie_word_embeddings=True,
    vocab_size_per_layer_input=262144,
)
_PHI = dict(
    _LLAMA,
    auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    original_max_position_embeddings=4096,
    rms_norm_eps=1e-5,
    rope_theta=1e4,
    sliding_window=262144,
)
_OLMO = dict(_LLAMA, rms_norm_eps=1e-6, rope_theta=500000, tie_word_embeddings=False)
_MISTRAL = dict(head_dim=128, hidden_act="silu", rms_norm_eps=1e-5, sliding_window=None)
_QWEN = dict(
    _LLAMA,
    head_dim=128,
    rms_norm_eps=1e-6,
    rope_theta=1000000,
    sliding_window=None,
    use_sliding_window=False,
)
_NOMIC = dict(
    activation_function="swiglu",
    auto_map={"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
    causal=False,
    layer_norm_epsilon=1e-12,
    mlp_fc1_bias=False,
    mlp_fc2_bias=False,
    n_embd=768,
    n_head=12,
    n_inner=3072,
    n_layer=12,
    n_positions=8192,
    parallel_block=False,
    prenorm=False,
    qkv_proj_bias=False,
    rotary_emb_base=1000,
    rotary_emb_fraction=1.0,
    rotary_emb_interleaved=False,
    rotary_emb_scale_base=None,
    scale_attn_by_inverse_layer_idx=False,
    scale_attn_weights=True,
    type_vocab_size=2,
    use_rms_norm=False,
)
_MODERNBERT = dict(
    attention_bias=False,
    classifier_activation="gelu",
    classifier_bias=False,
    classifier_pooling="mean",
    decoder_bias=True,
    global_attn_every_n_layers=3,
    global_rope_theta=160000.0,
    hidden_activation="gelu",
    layer_norm_eps=1e-5,
    local_attention=128,
    local_rope_theta=10000.0,
    mlp_bias=False,
    norm_bias=False,
    norm_eps=1e-5,
    position_embedding_type="absolute",
)

PUBLISHED = {
    "gemma-2-9b": _named(
        "Gemma2ForCausalLM",
        "gemma2",
        **_GEMMA | _sizes(3584, 14336, 42, 16, 8, 256000, 8192),
        attn_logit_softcapping=50.0,
        cache_implementation="hybrid",
        final_logit_softcapping=30.0,
        hidden_act="gelu_pytorch_tanh",
        query_pre_attn_scalar=256,
        rope_theta=10000.0,
        sliding_window=4096,
    ),
    "gemma-3-1b-it": _named(
        "Gemma3ForCausalLM",
        "gemma3_text",
        **_GEMMA3 | _sizes(1152, 6912, 26, 4, 1, 262144, 32768),
        cache_implementation="hybrid",
        sliding_window_pattern=6,
    ),
    "gemma-3-4b-it": _named(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        text_config=dict(
            hidden_size=2560,
            intermediate_size=10240,
            model_type="gemma3_text",
            num_hidden_layers=34,
            rope_scaling=dict(factor=8.0, rope_type="linear"),
            sliding_window=1024,
        ),
    ),
    "gemma-4-E2B-it": _named(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        tie_word_embeddings=True,
        text_config=dict(
            _GEMMA4 | _sizes(1536, 6144, 35, 8, 1, 262144, 131072),
            attention_k_eq_v=False,
            hidden_size_per_layer_input=256,
            layer_types=_layers(5, 35),
            num_kv_shared_layers=20,
            sliding_window=512,
            use_bidirectional_attention=None,
            use_double_wide_mlp=True,
        ),
    ),
    "gemma-4-31B-it": _named(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        tie_word_embeddings=True,
        text_config=dict(
            _GEMMA4 | _sizes(5376, 21504, 60, 32, 16, 262144, 262144),
            attention_k_eq_v=True,
            hidden_size_per_layer_input=0,
            layer_types=_layers(6, 60),
            num_experts=None,
            num_global_key_value_heads=4,
            num_kv_shared_layers=0,
            sliding_window=1024,
            use_bidirectional_attention="vision",
            use_double_wide_mlp=False,
        ),
    ),
    "embeddinggemma-300m": _named(
        "Gemma3TextModel",
        "gemma3_text",
        **_GEMMA3 | _sizes(768, 1152, 24, 3, 1, 262144, 2048),
        layer_types=_layers(6, 24),
        use_bidirectional_attention=True,
    ),
    "Phi-3.5-mini-instruct": _named(
        "Phi3ForCausalLM",
        "phi3",
        **_PHI | _sizes(3072, 8192, 32, 32, 32, 32064, 131072),
        rope_scaling=_longrope(short=(1, 2.84), long=(1.08, 64.84)),
        tie_word_embeddings=False,
    ),
    "Phi-4-mini-instruct": _named(
        "Phi3ForCausalLM",
        "phi3",
        **_PHI | _sizes(3072, 8192, 32, 24, 8, 200064, 131072),
        full_attn_mod=1,
        interpolate_factor=1,
        lm_head_bias=False,
        mlp_bias=False,
        partial_rotary_factor=0.75,
        rope_scaling=_longrope(short=(1, 1), long=(1, 47.77)),
        tie_word_embeddings=True,
    ),
    "granite-3-8b": _named(
        "GraniteForCausalLM",
        "granite",
        **_LLAMA | _sizes(4096, 12800, 40, 32, 8, 49159, 131072),
        attention_multiplier=0.0078125,
        embedding_multiplier=12.0,
        logits_scaling=16.0,
        mlp_bias=False,
        residual_multiplier=0.22,
        rms_norm_eps=1e-5,
        rope_scaling=None,
        rope_theta=1e7,
        tie_word_embeddings=True,
    ),
    "OLMo-2-7B": _named(
        "Olmo2ForCausalLM",
        "olmo2",
        **_OLMO | _sizes(4096, 11008, 32, 32, 32, 100352, 4096),
        rope_scaling=None,
    ),
    "Olmo-3-7B": _named(
        "Olmo3ForCausalLM",
        "olmo3",
        **_OLMO | _sizes(4096, 11008, 32, 32, 32, 100278, 65536),
        layer_types=_layers(4, 32),
        rope_scaling=dict(
            attention_factor=1.2079441541679836,
            beta_fast=32,
            beta_slow=1,
            factor=8.0,
            original_max_position_embeddings=8192,
            rope_type="yarn",
        ),
        sliding_window=4096,
    ),
    "SmolLM3-3B": _named(
        "SmolLM3ForCausalLM",
        "smollm3",
        **_LLAMA | _sizes(2048, 11008, 36, 16, 4, 128256, 65536),
        layer_types=_layers(1, 36),
        max_window_layers=28,
        mlp_bias=False,
        no_rope_layer_interval=4,
        no_rope_layers=[1, 1, 1, 0] * 9,
        pretraining_tp=2,
        rms_norm_eps=1e-6,
        rope_scaling=None,
        rope_theta=5e6,
        sliding_window=None,
        tie_word_embeddings=True,
        use_sliding_window=False,
    ),
    "Ministral-3-3B": _named(
        "Mistral3ForConditionalGeneration",
        "mistral3",
        text_config=dict(
            _MISTRAL | _sizes(3072, 9216, 26, 32, 8, 131072, 262144),
            model_type="ministral3",
            rope_parameters=dict(
                beta_fast=32.0,
                beta_slow=1.0,
                factor=16.0,
                llama_4_scaling_beta=0.1,
                mscale=1.0,
                mscale_all_dim=1.0,
                original_max_position_embeddings=16384,
                rope_theta=1e6,
                rope_type="yarn",
                type="yarn",
            ),
            tie_word_embeddings=True,
        ),
    ),
    "Mistral-Small-3.1-24B": _named(
        "Mistral3ForConditionalGeneration",
        "mistral3",
        text_config=dict(
            _MISTRAL | _sizes(5120, 32768, 40, 32, 8, 131072, 131072),
            model_type="mistral",
            rope_theta=1e9,
        ),
    ),
    "aya-23-8B": _named(
        "CohereForCausalLM",
        "cohere",
        **_LLAMA | _sizes(4096, 14336, 32, 32, 8, 256000, 8192),
        layer_norm_eps=1e-5,
        logit_scale=0.0625,
        rope_theta=10000,
        use_qk_norm=False,
    ),
    "DeepSeek-R1-0528-Qwen3-8B": _named(
        "Qwen3ForCausalLM",
        "qwen3",
        **_QWEN | _sizes(4096, 12288, 36, 32, 8, 151936, 131072),
        max_window_layers=36,
        rope_scaling=dict(
            attn_factor=0.8782488562869419,
            factor=4.0,
            original_max_position_embeddings=32768,
            rope_type="yarn",
        ),
        tie_word_embeddings=False,
    ),
    "Qwen3.5-0.8B": _named(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        tie_word_embeddings=True,
        text_config=dict(
            _delta_net(24, 16) | _sizes(1024, 3584, 24, 8, 2, 248320, 262144),
            model_type="qwen3_5_text",
            tie_word_embeddings=True,
        ),
    ),
    "Qwen3.5-35B-A3B": _named(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        tie_word_embeddings=False,
        text_config=dict(
            _delta_net(40, 32),
            hidden_size=2048,
            max_position_embeddings=262144,
            model_type="qwen3_5_moe_text",
            moe_intermediate_size=512,
            num_attention_heads=16,
            num_experts=256,
            num_experts_per_tok=8,
            num_hidden_layers=40,
            num_key_value_heads=2,
            router_aux_loss_coef=0.001,
            shared_expert_intermediate_size=512,
            vocab_size=248320,
        ),
    ),
    "LFM2-1.2B": _named(
        "Lfm2ForCausalLM",
        "lfm2",
        **_sizes(2048, 12288, 16, 32, 8, 65536, 128000),
        block_auto_adjust_ff_dim=True,
        block_dim=2048,
        block_ff_dim=12288,
        block_ffn_dim_multiplier=1.0,
        block_multiple_of=256,
        block_norm_eps=1e-5,
        block_use_swiglu=True,
        conv_L_cache=3,
        conv_bias=False,
        conv_dim=2048,
        conv_dim_out=2048,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        norm_eps=1e-5,
        num_heads=32,
        rope_theta=1e6,
        torch_dtype="bfloat16",
        use_pos_enc=True,
    ),
    "nomic-embed-text-v1": _named(
        "NomicBertModel",
        "nomic_bert",
        **_NOMIC | _sizes(768, 3072, 12, 12, None, 30528, 8192),
        rope_parameters=dict(factor=2.0, rope_theta=1000.0, rope_type="dynamic"),
        rotary_scaling_factor=2,
    ),
    "nomic-embed-text-v1.5": _named(
        "NomicBertModel",
        "nomic_bert",
        **_NOMIC | _sizes(768, 3072, 12, 12, None, 30528, 2048),
        max_trained_positions=2048,
        rope_parameters=dict(rope_theta=1000.0, rope_type="default"),
        rotary_scaling_factor=None,
    ),
    "ModernBERT-large-zeroshot-v2.0": _named(
        "ModernBertForSequenceClassification",
        "modernbert",
        **_MODERNBERT | _sizes(1024, 2624, 28, 16, None, 50368, 8192),
        id2label={"0": "entailment", "1": "not_entailment"},
    ),
}
