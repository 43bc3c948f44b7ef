"""The figures behind /metrics and the log's throughput line."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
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
from samebit.frontend.api.outputs import EngineStats, RequestOutput
from samebit.frontend.async_llm import AsyncLLM
from samebit.frontend.protocols.memory import MemoryBudget
from samebit.frontend.protocols.service import Service

logger = logging.getLogger(__name__)

_BOUNDS = [float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 2, 5)]  # seconds
_LOG_INTERVAL = 10.0


class Histogram:
    """Unlike prometheus_client's, takes many equal samples at once: tokens arrive in groups."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += count
        self._sum += seconds * count

    def add_to(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(self._counts), strict=True)
        family.add_metric(labels, list(buckets), self._sum)


class Metrics:
    """The server's own counts. Only the event loop calls it, so it takes no lock."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.first_token = Histogram()
        self.between_tokens = Histogram()
        self.request = Histogram()
        self.finish_reasons = Counter({"stop": 0, "length": 0})
        self.statuses: Counter[int] = Counter()

    def watch_request(self) -> Callable[[int, Any], None]:
        """Returns the `on_output` of a request that arrives now."""
        arrival = time.monotonic()
        last_token_times: dict[int, float | None] = {}  # by prompt

        def on_output(index: int, output: Any) -> None:
            if output.finished:
                self.request.observe(time.monotonic() - arrival)
            if isinstance(output, RequestOutput):
                last_token_times[index] = self._observe(
                    output, arrival, last_token_times.get(index)
                )

        return on_output

    def _observe(self, output: RequestOutput, arrival: float, since: float | None) -> float | None:
        """Counts an output's tokens. Returns the time of the last one: the next call's `since`."""
        num_tokens = 0
        for choice in output.outputs:
            num_tokens = max(num_tokens, len(choice.token_ids))
            if choice.finish_reason:
                self.finish_reasons[choice.finish_reason] += 1
        times = output.metrics
        if not (num_tokens and times and times.first_token_time and times.last_token_time):
            return since
        if since is None:
            since, num_tokens = times.first_token_time, num_tokens - 1
            self.first_token.observe(since - arrival)
        if num_tokens:
            self.between_tokens.observe((times.last_token_time - since) / num_tokens, num_tokens)
        return times.last_token_time

    async def expose(self, service: Service) -> bytes:
        """Show metrics for Prometheus."""
        stats = None
        with suppress(EngineDeadError):
            stats = await service.engine.stats()
        return generate_latest(_Snapshot(list(self._families(service.model_names[0], stats))))

    def _families(self, model_name: str, stats: EngineStats | None) -> Iterator[Metric]:
        labels, budget = {"model_name": model_name}, self._budget
        own = [
            metrics.Gauge(f"samebit:{name}", labels, float(value), meaning)
            for name, value, meaning in (
                ("engine_alive", stats is not None, "0 once the engine is lost for good"),
                ("request_memory_bytes", budget.used, "What counts against max_memory_bytes"),
                ("num_requests_waiting_for_memory", budget.num_waiting, "Not yet in the queue"),
            )
        ]
        for each in [
            *own,
            *(metrics.engine_metrics(stats, "samebit", model_name) if stats else ()),
        ]:
            kind = GaugeMetricFamily if isinstance(each, metrics.Gauge) else CounterMetricFamily
            figure = kind(each.name, each.meaning, labels=["model_name"])
            figure.add_metric([model_name], each.value)
            yield figure
        for name, label, counts, meaning in (
            ("request_success", "finished_reason", self.finish_reasons, "Choices finished"),
            ("http_requests", "status", self.statuses, "POST requests answered"),
        ):
            counter = CounterMetricFamily(f"samebit:{name}", meaning, labels=["model_name", label])
            for value, count in counts.items():
                counter.add_metric([model_name, str(value)], count)
            yield counter
        for name, histogram, meaning in (
            ("time_to_first_token_seconds", self.first_token, "From arrival to the first token"),
            ("inter_token_latency_seconds", self.between_tokens, "Time between tokens"),
            ("e2e_request_latency_seconds", self.request, "From a prompt's arrival to its end"),
        ):
            family = HistogramMetricFamily(f"samebit:{name}", meaning, labels=["model_name"])
            histogram.add_to(family, [model_name])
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
