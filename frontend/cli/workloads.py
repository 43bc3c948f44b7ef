"""The standard workloads, and how one round of one is timed."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from samebit.frontend.api.params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from samebit.frontend.async_llm import AsyncLLM


@dataclass(frozen=True)
class Workload:
    """Requests that all arrive at once. End-of-sequence is ignored, so every count is exact."""

    requests: int
    tokens_in: int
    tokens_out: int
    temperature: float = 0.0
    top_p: float = 1.0
    logprobs: int | None = None

    @property
    def counted_tokens(self) -> int:
        """What the rate counts: output tokens, or prompt tokens where only one comes out."""
        return self.requests * (self.tokens_in if self.tokens_out == 1 else self.tokens_out)

    def warm_up(self) -> Workload:
        """Returns a short workload that has the same kind of steps."""
        tokens_in = min(self.tokens_in, max(1, 512 // self.requests))
        return replace(self, tokens_in=tokens_in, tokens_out=min(self.tokens_out, 8))

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Returns random ids. Take a new seed for each round, so that no cache helps."""
        generator = random.Random(f"{self} {seed}")
        return [
            generator.choices(range(vocab_size), k=self.tokens_in) for _ in range(self.requests)
        ]

    def sampling_params(self, output_kind: RequestOutputKind) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.tokens_out,
            temperature=self.temperature,
            top_p=self.top_p,
            logprobs=self.logprobs,
            ignore_eos=True,
            output_kind=output_kind,
        )


WORKLOADS = MappingProxyType(
    {
        "single": Workload(1, 32, 128),
        "batch": Workload(32, 128, 128),
        "prefill": Workload(4, 1024, 1),
        "long": Workload(1, 4096, 128),
        "sampled": Workload(32, 128, 128, temperature=0.8, top_p=0.95, logprobs=0),
    }
)


@dataclass(frozen=True)
class Round:
    """Times are in seconds, as the reader of each stream sees them."""

    tokens_per_second: float
    to_first_token: list[float]  # one for each request
    between_tokens: list[float]  # one for each later token; 0 if it came with the one before


async def run_round(engine: AsyncLLM, workload: Workload, seed: int) -> Round:
    prompts = workload.prompts(engine.model_info.vocab_size, seed)
    params = workload.sampling_params(RequestOutputKind.DELTA)
    to_first_token: list[float] = []
    between_tokens: list[float] = []

    async def read(prompt: list[int]) -> None:
        waits, last = to_first_token, start
        async for output in engine.generate({"prompt_token_ids": prompt}, params):
            now = time.perf_counter()
            for _ in output.outputs[0].token_ids:
                waits.append(now - last)
                waits, last = between_tokens, now

    await engine.reset_prefix_cache()
    start = time.perf_counter()
    await asyncio.gather(*map(read, prompts))
    seconds = time.perf_counter() - start
    return Round(workload.counted_tokens / seconds, to_first_token, between_tokens)
