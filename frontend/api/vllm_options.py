"""The options that vLLM or an HTTP protocol has and Samebit lacks, for every entry point.

One that asks for nothing passes: it is empty, it has its neutral value, or no result could depend
on it. Any other is refused, with what to do instead. An option that Samebit gains leaves its table.
"""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sized
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

from samebit.frontend.api.errors import UnsupportedOptionError

F = TypeVar("F", bound=Callable[..., Any])


class Option(NamedTuple):
    neutral: tuple[object, ...] | None  # None: every value is
    advice: str = ""
    is_switch: bool = False  # its flag takes no value

    def asks_for_nothing(self, value: object) -> bool:
        if self.neutral is None or value is None or (isinstance(value, Sized) and not len(value)):
            return True
        each = value if isinstance(value, list) else [value]  # a call takes one for each prompt
        return value in self.neutral or all(item in self.neutral for item in each)


Table = Mapping[str, Option]


def _harmless(names: str, *, is_switch: bool = False) -> dict[str, Option]:
    return dict.fromkeys(names.split(), Option(None, is_switch=is_switch))


def _lacking(advice: str, only_empty: str = "", **neutral: object) -> dict[str, Option]:
    """Returns options that are refused with `advice`. Keywords give their neutral values."""
    return dict.fromkeys(only_empty.split(), Option((), advice)) | {
        name: Option(value if isinstance(value, tuple) else (value,), advice, type(value) is bool)
        for name, value in neutral.items()
    }


def _table(*parts: Table) -> Table:
    return MappingProxyType({name: option for part in parts for name, option in part.items()})


_NO_OTHER_INPUT = "Samebit reads text, token ids and images only"
_NO_PROCESSORS = "steer tokens with logit_bias, allowed_token_ids, bad_words or structured_outputs"
_NO_BEAMS = "there is no beam search, so sample n choices and rank them by their logprobs"
_NO_WATERMARK = "outputs carry no watermark, but `verify` tells whether a model wrote one"

# `LLM(...)`, `EngineArgs(...)` and the flags of every command.
ENGINE = _table(
    # These tune vLLM's kernels, scheduler and loader, or the reading of images and sound.
    _harmless(
        """
        all2all_backend async_scheduling_depth
        attention_backend attention_config cache_aware_admission_threshold
        cache_aware_admission_window compilation_config cp_kv_cache_interleave_size
        cpu_distributed_timeout_seconds cuda_graph_sizes cudagraph_capture_sizes
        data_parallel_coordinator_startup_timeout_seconds dbo_decode_token_threshold
        dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
        distributed_timeout_seconds dp_sync_interval elastic_ep_max_dp_size encoder_cache_size
        eplb_config expert_placement_strategy fault_tolerance_config gdn_prefill_backend
        guided_decoding_backend ignore_patterns ir_op_priority jit_monitor_mode kda_decode_backend
        kda_prefill_backend kernel_config kv_cache_metrics_sample kv_offloading_backend
        linear_backend long_prefill_token_threshold lora_split_k_reduction
        mamba_backend mamba_block_size mamba_cache_mode mamba_cache_philox_rounds mamba_config
        mamba_prefill_backend mamba_ssu_algorithm master_addr master_port
        max_async_kv_loads_per_step max_cudagraph_capture_size max_expert_lora_rank
        max_long_partial_prefills max_num_active_seqs max_num_inflight_kv_loads
        max_num_partial_prefills max_num_scheduled_tokens max_parallel_loading_workers
        max_seq_len_to_capture media_io_kwargs mm_encoder_attn_backend mm_encoder_attn_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
        mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb
        mm_processor_cache_type mm_processor_device mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc model_loader_extra_config moe_backend
        num_scheduler_steps numa_bind_cpus numa_bind_nodes offload_backend offload_num_in_group
        offload_prefetch_step optimization_level performance_mode pp_microbatch_min_tokens
        preemption_mode prefill_schedule_interval prefix_cache_retention_interval
        prefix_caching_hash_algo prefix_match_unit pt_load_map_location renderer_num_workers
        replayssm_buffer_len safetensors_load_strategy safetensors_prefetch_block_size
        safetensors_prefetch_num_threads served_model_name shutdown_timeout sleep_mode_backend
        sleep_preserve_parameter_names sparse_indexer_topk_backend stream_interval swap_space
        ubatch_size video_pruning_method video_pruning_rate watchdog_config watermark
        """
    ),
    _harmless(
        """
        aggregate_engine_logging allow_deprecated_quantization async_scheduling
        checkpoint_prepare_on_startup dcp_q_replicate disable_async_output_proc disable_cascade_attn
        disable_chunked_mm_input disable_custom_all_reduce disable_hybrid_kv_cache_manager
        disable_mm_preprocessor_cache disable_nccl_for_dp_synchronization
        enable_batch_sharded_sampling enable_chunked_prefill enable_cumem_allocator enable_dbo
        enable_ep_weight_filter enable_eplb enable_expert_parallel enable_extensible_kv_cache
        enable_fault_tolerance enable_flashinfer_autotune enable_hc_sp enable_lora_embedding_modules
        enable_mamba_shared_prefix_checkpoint enable_mixed_moe_lora_format enable_moe_shared_loras
        enable_nccl_comm_suspend enable_shm_tensor_arena enable_sleep_mode
        enable_tower_connector_lora fail_on_environ_validation fully_sharded_loras
        interleave_mm_strings kv_sharing_fast_prefill
        long_prefill_token_threshold_adaptive mm_device_do_normalize monokernel numa_bind
        ray_workers_use_nsight scheduler_reserve_full_isl shuffle_safetensors_files
        skip_mm_profiling sleep_mode_offload_cudagraph specialize_active_lora swa_bounded_replay
        use_replayssm use_tqdm_on_load use_v2_block_manager
        """,
        is_switch=True,
    ),
    _lacking(
        "split a model with tensor_parallel_size, which can be any number",
        pipeline_parallel_size=1,
        prefill_context_parallel_size=1,
        decode_context_parallel_size=1,
    ),
    _lacking(
        "data_parallel_size starts replicas, and distributed_executor_backend='ray' spans machines",
        "data_parallel_address data_parallel_rank data_parallel_rpc_port data_parallel_size_local "
        "data_parallel_start_rank",
        nnodes=1,
        node_rank=0,
        data_parallel_backend="mp",
        data_parallel_external_lb=False,
        data_parallel_hybrid_lb=False,
        data_parallel_multi_port_external_lb=False,
        enable_elastic_ep=False,
    ),
    _lacking(
        "kv_cache_dtype='int8' quantizes every layer's KV cache, and states stay float32",
        "kv_cache_dtype_skip_layers",
        mamba_cache_dtype="auto",
        mamba_ssm_cache_dtype="auto",
        calculate_kv_scales=False,
        enable_mamba_cache_stochastic_rounding=False,
    ),
    _lacking(
        "weights and caches stay on their device; use quantization or tensor_parallel_size",
        "cpu_offload_params ec_events_config ec_manager_config ec_transfer_config kv_events_config "
        "kv_offloading_size kv_transfer_config offload_params",
        cpu_offload_gb=0,
        offload_group_size=0,
    ),
    _lacking(
        "a model is read from its own files in the hub's format, and hf_overrides edits its config",
        "code_revision hf_config_path model_class_overrides model_weights rope_scaling rope_theta",
        config_format=("auto", "hf"),
        tokenizer_mode=("auto", "hf"),
        convert=("auto", "none", "embed"),
        disable_sliding_window=False,
    ),
    _lacking(
        "Samebit runs its own code only, with no plugins",
        "additional_config diffusion_config engram_config io_processor_plugin "
        "reasoning_parser_plugin scheduler_cls worker_extension_cls",
        model_impl=("auto", "vllm"),
        worker_cls="auto",
    ),
    _lacking(
        _NO_OTHER_INPUT,
        "default_mm_loras",
        enable_prompt_embeds=False,
        enable_mm_embeds=False,
        mm_encoder_only=False,
    ),
    _lacking(_NO_PROCESSORS, "logits_processors masked_token_ids"),
    _lacking(_NO_WATERMARK, "watermark_config"),
    _lacking(
        "set the level of the logger 'samebit', as `serve --log-level` does",
        "logging_config",
        log_level=("WARNING", "ERROR", "CRITICAL"),
        enable_logging_iteration_details=False,
        jit_monitor_verbose=False,
    ),
    _lacking(
        "`stats` and /metrics have all the figures that there are",
        "custom_histogram_buckets show_hidden_metrics_for_version",
        cudagraph_metrics=False,
        enable_mfu_metrics=False,
        enable_mm_processor_stats=False,
        kv_cache_metrics=False,
        per_request_spec_decode_metrics="none",
    ),
    _lacking("use an outside profiler", "profiler_config", enable_layerwise_nvtx_tracing=False),
    _lacking("use quantization='q8_0' or 'q4_0', or a quantized checkpoint", "quantization_config"),
    _lacking("use speculative_config", "speculative_model"),
    _lacking("use max_waiting_requests", "max_num_queued_reqs max_num_queued_tokens"),
    _lacking("use CUDA_VISIBLE_DEVICES", "device_ids"),
    _lacking(
        "an update holds whole tensors",
        weight_transfer_config=tuple({"backend": name} for name in ("nccl", "ipc", "inproc")),
    ),
    _lacking("use skip_tokenizer_init", tokens_only=False),
    _lacking("an adapter is applied whole", "lora_target_modules max_lora_cls_labels"),
    _lacking("an adapter has the model's dtype and vocabulary", lora_dtype="auto"),
    _harmless("lora_extra_vocab_size max_cpu_loras"),
    _lacking(
        "the server has /metrics, and no traces", "collect_detailed_traces otlp_traces_endpoint"
    ),
    _lacking("the sampler has one arithmetic", use_fp64_gumbel=False),
    _lacking("use `verify` or `loglikelihood`", enable_trace_replay=False),
    _lacking(
        "a request can ask for processed_logprobs, logits and hidden states",
        "aux_output_config",
        enable_return_routed_experts=False,
    ),
    _lacking(
        "TRL asks for it under top_k, top_p or min_p, unless vllm_importance_sampling_correction "
        "is off; the finite processed_logprobs are the tokens that could be sampled",
        return_sampling_mask=False,
    ),
    _lacking(
        "set it for each request, in StructuredOutputsParams",
        "reasoning_config",
        structured_outputs_config=tuple(
            {"backend": name} for name in ("auto", "guidance", "xgrammar", "outlines")
        ),
    ),
)

# In Python there are two more, which the server has as flags of its own.
ENGINE_KEYWORDS = _table(
    ENGINE,
    _lacking("pass it to `chat`", "chat_template"),
    _lacking("give StructuredOutputsParams a reasoning_end", "reasoning_parser"),
)

# More flags of `samebit serve`.
SERVER = _table(
    _harmless(
        """
        api_server_count h11_max_header_count h11_max_incomplete_event_size max_log_len
        sse_keep_alive_interval
        """
    ),
    _harmless(
        """
        disable_fastapi_docs disable_frontend_multiprocessing
        enable_flash_late_interaction enable_log_deltas enable_offline_docs
        enable_prompt_tokens_details enable_request_id_headers enable_scale_out
        enable_tokenizer_info_endpoint
        """,
        is_switch=True,
    ),
    _lacking(
        "a proxy in front of the server can do that",
        "middleware root_path ssl_ca_certs ssl_ciphers uds",
        allow_credentials=False,
        allowed_headers="*",
        allowed_methods="*",
        enable_ssl_refresh=False,
        ssl_cert_reqs=0,
    ),
    _lacking(
        "each request can ask for that itself",
        enable_force_include_usage=False,
        return_tokens_as_token_ids=False,
    ),
    _lacking(
        "all that a request sends reaches the one template that --chat-template chooses",
        "reasoning_effort_map",
        chat_template_content_format="auto",
        exclude_tools_when_tool_choice_none=False,
        response_role="assistant",
        trust_request_chat_template=False,
    ),
    _lacking(
        "no log holds text, but --record stores requests and replies", enable_log_outputs=False
    ),
    _lacking("only a fault of the server's own is logged with its stack", log_error_stack=False),
    _lacking("use --tool-call-parser", "tool_parser_plugin tool_server tool_strict_level"),
    _lacking("read /metrics", enable_per_request_metrics=False, enable_server_load_tracking=False),
    _lacking("system_fingerprint is computed", "fingerprint_value", fingerprint_mode="full"),
    _lacking("the server speaks HTTP, from one process", "grpc_port"),
)

SAMPLING = _table(
    _harmless("flat_logprobs output_text_buffer_length skip_clone skip_reading_prefix_cache"),
    _harmless("stream_interval"),
    _lacking(_NO_BEAMS, best_of=1, early_stopping=False, length_penalty=1, use_beam_search=False),
    _lacking(_NO_PROCESSORS, "extra_args logits_processors vllm_xargs"),
    _lacking(_NO_WATERMARK, watermarking=False),
    _lacking(
        "use structured_outputs",
        "guided_choice guided_decoding guided_decoding_backend guided_grammar guided_json "
        "guided_regex guided_whitespace_pattern",
    ),
    _lacking("use max_tokens or stop", "repetition_detection"),
    _lacking(
        "use logprob_token_ids, or `loglikelihood`",
        "prompt_logprob_token_ids trace_decode_token_ids",
        prompt_logprob_start=0,
    ),
    _lacking("routes to experts are not reported", routed_experts_prompt_start=0),
    _lacking("pass it in tokenization_kwargs", "truncate_prompt_tokens"),
)

STRUCTURED_OUTPUTS = _table(
    _lacking('write "additionalProperties": false', disable_additional_properties=False),
    _lacking("write the tags in a grammar", "structural_tag"),
    _harmless("disable_fallback"),
)

# `PoolingParams` and `PoolerConfig`.
POOLING = _table(
    _harmless("enable_flash_late_interaction output_kind requires_token_ids"),
    _harmless("skip_reading_prefix_cache"),
    _lacking("use use_activation", "activation normalize softmax"),
    _lacking(
        "ask for token_embed or token_classify, or for no activation, and work on that result",
        "extra_kwargs late_chunking_params late_interaction_params logit_bias logit_mean "
        "logit_sigma returned_token_ids step_tag_id",
        tok_pooling_type="ALL",
    ),
    _lacking("use truncate_prompt_tokens", "max_embed_len", enable_chunked_processing=False),
)

# Keywords of `generate`, `chat` and the other calls.
CALL = _table(
    _harmless(
        """
        arrival_time data_parallel_rank kv_hints prompt_text reset_connector reset_running_requests
        session_id start_engine_loop trace_headers usage_context enable_multiprocessing
        """
    ),
    _lacking("`generate`, `chat` and `add_request` take one", priority=0),
    _lacking("pass it in a prompt, or to a chat", "mm_processor_kwargs"),
    _lacking("content is adapted to the template", chat_template_content_format=("auto", "string")),
    _lacking("use structured_outputs", "guided_options_request reasoning_parser_kwargs"),
    _lacking("pass it in tokenization_kwargs", "truncate_prompt_tokens"),
    _lacking("pass the ids as the prompt", "prompt_token_ids"),
    _lacking("read `stats`", "stat_loggers"),
    _lacking("a fingerprint names the weights", "baseline weight_version"),
)

# Fields of an HTTP body. A route's own fields come first, so some of these exist on some routes.
BODY = _table(
    SAMPLING,
    CALL,
    _harmless(
        """
        cache_control client_metadata metadata prediction prompt_cache_key prompt_cache_options
        prompt_cache_retention request_id safety_identifier service_tier store user
        """
    ),
    _lacking(
        "",
        "bad_words functions kv_transfer_params suffix truncate_prompt_tokens",
        background=False,
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        echo=False,
        embed_dtype="float32",
        encoding_format="float",
        endianness=("little", "native"),
        function_call="none",
        include_reasoning=True,
        modalities=["text"],
        reasoning_effort="none",
        spaces_between_special_tokens=True,
        stream=False,
        top_logprobs=0,
        truncation="disabled",
        verbosity="medium",
    ),
    _lacking("use use_activation", "activation normalize"),
    _lacking("this route takes token ids only", "content_parts features"),
    _lacking("tensors have the checkpoint's names and shapes", is_checkpoint_format=True),
    _lacking("the template is chosen at start-up, with --chat-template", "chat_template"),
    _lacking(
        "the server stores no conversation, so send all of it in input",
        "conversation previous_response_id",
    ),
)

# Methods of vLLM's engines, with what to use instead.
_METHODS: Mapping[str, str] = MappingProxyType(
    {
        "beam_search": _NO_BEAMS,
        **dict.fromkeys(("apply_model", "collective_rpc"), "use update_weights or stage_weights"),
        **dict.fromkeys(("enqueue", "enqueue_chat", "wait_for_completion"), "use llm_engine"),
        **dict.fromkeys(("start_profile", "stop_profile"), "use an outside profiler"),
        **dict.fromkeys(("get_weight_version", "update_weight_version"), "read `fingerprint`"),
        "release_kv_cache_memory": "use sleep",
        "reward": "use encode",
    }
)


def check(
    options: Mapping[str, Any],
    table: Table,
    known: Iterable[str] = (),  # Samebit's own names, for mending a typo
    spell: Callable[[Any], str] = repr,  # a value, as the caller would write it
) -> None:
    """Raises UnsupportedOptionError for the first of `options` that does not pass."""
    for name, value in options.items():
        if (option := table.get(name)) is None:
            raise unknown(name, [*known, *table])
        if not option.asks_for_nothing(value):
            advice = f": {option.advice}" if option.advice else ""
            neutral = f" or set it to {spell(option.neutral[0])}" if option.neutral else ""
            message = f"{name} is not supported here{advice}; remove it{neutral}"
            raise UnsupportedOptionError(message, name)


def unknown(name: str, known: Iterable[str]) -> UnsupportedOptionError:
    likely = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0.8)
    advice = f"did you mean {likely[0]}?" if likely else "check its spelling, or remove it"
    return UnsupportedOptionError(f"{name} is not a known option; {advice}", name)


def no_attribute(owner: object, name: str) -> AttributeError:
    advice = f", which vLLM has: {_METHODS[name]}" if name in _METHODS else ""
    message = f"Samebit's {type(owner).__name__} has no attribute {name!r}{advice}"
    return AttributeError(message, name=name, obj=owner)


def accepting(table: Table) -> Callable[[F], F]:
    """Makes a function or a dataclass also take the table's options as keywords.

    They stay out of its signature, by which some frameworks choose what to pass.
    """

    def decorate(target: Any) -> Any:
        if inspect.isclass(target):
            cast(Any, target).__init__ = decorate(target.__init__)
            return target
        own = frozenset(inspect.signature(target).parameters)

        @functools.wraps(target)
        def call(*args: Any, **keywords: Any) -> Any:
            if not own.issuperset(keywords):
                check({k: keywords.pop(k) for k in list(keywords) if k not in own}, table, own)
            return target(*args, **keywords)

        return call

    return decorate
