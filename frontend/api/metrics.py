"""An engine's statistics, under the names that vLLM gives them after its prefix."""

from dataclasses import dataclass

from samebit.frontend.api.outputs import EngineStats


@dataclass
class Metric:
    name: str
    labels: dict[str, str]
    value: float
    meaning: str


class Gauge(Metric):
    """A level."""


class Counter(Metric):
    """A count since the engine's start."""


def engine_metrics(stats: EngineStats, prefix: str, model_name: str) -> list[Metric]:
    rows = (
        (Gauge, "num_requests_running", stats.running, "Sequences being computed"),
        (Gauge, "num_requests_waiting", stats.waiting, "Sequences that wait"),
        (Gauge, "replicas_ready", stats.replicas_ready, "Replicas that are not restarting"),
        (Gauge, "kv_cache_usage_perc", kv_usage(stats), "The share of KV blocks in use, 0 to 1"),
        (Counter, "prompt_tokens", stats.prompt_tokens, "Prompt tokens taken in"),
        (Counter, "generation_tokens", stats.generation_tokens, "Tokens generated"),
        (
            Counter,
            "prefix_cache_queries",
            stats.prefix_query_tokens,
            "Tokens looked up in the prefix cache",
        ),
        (Counter, "prefix_cache_hits", stats.prefix_hit_tokens, "Tokens found in the prefix cache"),
        (Counter, "num_preemptions", stats.preemptions, "Sequences put back to wait for KV blocks"),
        (Counter, "spec_decode_num_draft_tokens", stats.draft_tokens, "Tokens drafted"),
        (
            Counter,
            "spec_decode_num_accepted_tokens",
            stats.draft_tokens_accepted,
            "Drafted tokens kept",
        ),
        (Counter, "engine_restarts", stats.restarts, "Restarts after a crash or a stall"),
    )
    return [
        kind(f"{prefix}:{name}", {"model_name": model_name}, value, meaning)
        for kind, name, value, meaning in rows
    ]


def kv_usage(stats: EngineStats) -> float:
    return 1 - stats.kv_blocks_free / stats.kv_blocks_total if stats.kv_blocks_total else 0.0
