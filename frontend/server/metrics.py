"""The figures behind /metrics and the log's throughput line."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from samebit.frontend.api import metrics
from samebit.frontend.api.errors import EngineDeadError
from samebit.frontend.api.outputs import (
    CompletionOutput,
    EngineStats,
    RequestMetrics,
    RequestOutput,
)
from samebit.frontend.async_llm import AsyncLLM
from samebit.frontend.protocols.memory import MemoryBudget
from samebit.frontend.protocols.service import Service
from samebit.frontend.results.request_state import Delta

logger = logging.getLogger(__name__)

_LOG_INTERVAL = 10.0
_SECONDS = tuple(float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 2, 5))
_TOKENS = tuple(float(f"{digit}e{power}") for power in range(7) for digit in (1, 2, 5))
# Under vLLM's names, so that its dashboards read them.
_HISTOGRAMS = (
    ("time_to_first_token_seconds", "From arrival to the first token"),
    ("inter_token_latency_seconds", "Time between tokens"),
    ("e2e_request_latency_seconds", "From a prompt's arrival to its end"),
    ("request_queue_time_seconds", "From a prepared prompt to its first step"),
    ("request_prefill_time_seconds", "From the first step to the first token"),
    ("request_decode_time_seconds", "From the first token to the last"),
    ("request_time_per_output_token_seconds", "The mean time between a request's tokens"),
    ("request_prompt_tokens", "Tokens in a prompt"),
    ("request_generation_tokens", "Tokens in a choice"),
    ("request_max_num_generation_tokens", "Tokens in a prompt's longest choice"),
)


class Histogram:
    """Unlike prometheus_client's, takes many equal samples at once: tokens arrive in groups."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def add_to(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        buckets = zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)
        family.add_metric(labels, list(buckets), self._sum)


@dataclass(slots=True)
class _Watch:
    """The `on_output` of one request."""

    metrics: "Metrics"
    arrival: float

    def __call__(self, index: int, output: Any) -> None:
        if isinstance(output, Delta):
            self.metrics.count_tokens(output.outputs, output.seconds)
            if output.finished:
                self.metrics.count_generation(output.state.metrics, output.state.lengths)
                self.metrics.count_prompt(self.arrival, output.state.prompt_token_ids)
            return
        if isinstance(output, RequestOutput) and (times := output.metrics):
            first, last = times.first_token_time or 0, times.last_token_time or 0
            self.metrics.count_tokens(output.outputs, last - first, first - self.arrival)
            if output.finished:
                self.metrics.count_generation(times, [len(c.token_ids) for c in output.outputs])
        if output.finished:
            self.metrics.count_prompt(self.arrival, output.prompt_token_ids)


class Metrics:
    """The server's own counts. Only the event loop calls it, so it takes no lock."""

    def __init__(self, budget: MemoryBudget, prefix: str) -> None:
        self._budget, self._prefix = budget, prefix
        self._histograms = {
            name: Histogram(_SECONDS if name.endswith("seconds") else _TOKENS)
            for name, _ in _HISTOGRAMS
        }
        self.finish_reasons = Counter({"stop": 0, "length": 0})
        self.statuses: Counter[int] = Counter()

    def watch_request(self) -> Callable[[int, Any], None]:
        """Returns the `on_output` of a request that arrives now."""
        return _Watch(self, time.monotonic())

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value)

    def count_prompt(self, arrival: float, token_ids: list[int]) -> None:
        self._observe("e2e_request_latency_seconds", time.monotonic() - arrival)
        self._observe("request_prompt_tokens", len(token_ids))

    def count_tokens(
        self, choices: list[CompletionOutput], seconds: float, to_first: float | None = None
    ) -> None:
        """These tokens came within `seconds`. `to_first` is given if the first is among them."""
        most = 0
        for choice in choices:
            if len(choice.token_ids) > most:
                most = len(choice.token_ids)
            if choice.finish_reason:
                self.finish_reasons[choice.finish_reason] += 1
        if most and to_first is not None:
            self._observe("time_to_first_token_seconds", to_first)
            most -= 1
        if most:
            self._histograms["inter_token_latency_seconds"].observe(seconds / most, most)

    def count_generation(self, times: RequestMetrics, lengths: list[int]) -> None:
        for length in lengths:
            self._observe("request_generation_tokens", length)
        longest = max(lengths, default=0)
        self._observe("request_max_num_generation_tokens", longest)
        scheduled, first, last = times.scheduled_time, times.first_token_time, times.last_token_time
        if scheduled and first and last:
            self._observe("request_queue_time_seconds", scheduled - times.arrival_time)
            self._observe("request_prefill_time_seconds", first - scheduled)
            self._observe("request_decode_time_seconds", last - first)
            if longest > 1:
                self._observe(
                    "request_time_per_output_token_seconds", (last - first) / (longest - 1)
                )

    async def expose(self, service: Service) -> bytes:
        """Show metrics for Prometheus."""
        stats = None
        with suppress(EngineDeadError):
            stats = await service.engine.stats()
        return generate_latest(_Snapshot(list(self._families(service.model_names[0], stats))))

    def _families(self, model_name: str, stats: EngineStats | None) -> Iterator[Metric]:
        labels, budget, prefix = {"model_name": model_name}, self._budget, self._prefix
        own = [
            metrics.Gauge(f"{prefix}:{name}", labels, float(value), meaning)
            for name, value, meaning in (
                ("engine_alive", stats is not None, "0 once the engine is lost for good"),
                ("request_memory_bytes", budget.used, "What counts against max_memory_bytes"),
                ("num_requests_waiting_for_memory", budget.num_waiting, "Not yet in the queue"),
            )
        ]
        for each in [
            *own,
            *(metrics.engine_metrics(stats, prefix, model_name) if stats else ()),
        ]:
            kind = GaugeMetricFamily if isinstance(each, metrics.Gauge) else CounterMetricFamily
            figure = kind(each.name, each.meaning, labels=["model_name"])
            figure.add_metric([model_name], each.value)
            yield figure
        for name, label, counts, meaning in (
            ("request_success", "finished_reason", self.finish_reasons, "Choices finished"),
            ("http_requests", "status", self.statuses, "POST requests answered"),
        ):
            counter = CounterMetricFamily(f"{prefix}:{name}", meaning, labels=["model_name", label])
            for value, count in counts.items():
                counter.add_metric([model_name, str(value)], count)
            yield counter
        for name, meaning in _HISTOGRAMS:
            family = HistogramMetricFamily(f"{prefix}:{name}", meaning, labels=["model_name"])
            self._histograms[name].add_to(family, [model_name])
            yield family


@dataclass
class _Snapshot:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


async def log_throughput(engine: AsyncLLM, interval: float = _LOG_INTERVAL) -> None:
    """Runs until it is cancelled, and is silent while the engine is idle."""
    try:
        before, then = await engine.stats(), time.monotonic()
        while True:
            await asyncio.sleep(interval)
            stats, now = await engine.stats(), time.monotonic()
            if stats.steps > before.steps or stats.running or stats.waiting:
                logger.info(
                    "%.1f prompt tokens/s, %.1f output tokens/s, %d running, %d waiting, KV %.1f%%",
                    (stats.prompt_tokens - before.prompt_tokens) / (now - then),
                    (stats.generation_tokens - before.generation_tokens) / (now - then),
                    stats.running,
                    stats.waiting,
                    100 * metrics.kv_usage(stats),
                )
            before, then = stats, now
    except EngineDeadError as error:
        logger.error("the engine is dead: %r", str(error))
