"""The tokens a second that one frontend can carry, behind replicas whose tokens cost nothing.

The frontend's Python runs on one core at a time, so its limit is tokens over its CPU time.
"""

import asyncio
import random
import time
from queue import SimpleQueue
from statistics import median
from unittest.mock import patch

import msgspec

from samebit import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from samebit.engine_core import protocol
from samebit.workers.protocol import ModelInfo
from scripts.bench.report import Figure
from tests.checkpoints import SMOL
from tests.engines import generate

STREAMS, TOKENS = 512, 128
MODEL = ModelInfo(
    architecture="Fake",
    dtype="float32",
    vocab_size=49152,
    hidden_size=1,
    max_model_len=8192,
    is_encoder=False,
    tasks=("generate",),
)
READY = protocol.Ready(
    model=MODEL,
    model_digest="",
    kv_capacity=8192,
    num_blocks=512,
    max_num_seqs=256,
    cpu_isa=None,
    weight_bytes=[0],
)


class FakeReplica:
    """Each message is a step, with one token for every open sequence."""

    pause = 0.0

    def __init__(self, config, **options):
        self._inbox, self._left = SimpleQueue(), {}
        self._inbox.put(READY)
        self.send = self._inbox.put

    def wake(self):
        self._inbox.put(None)

    def close(self):
        pass

    def receive(self):
        while not (self._left and self._inbox.empty()):
            match message := self._inbox.get():
                case protocol.Add(requests):
                    self._left |= {c.id: r.max_tokens for r in requests for c in r.choices}
                case protocol.GetStats(call_id):
                    return protocol.Reply(call_id, protocol.CoreStats(), "")
                case _:
                    return message
        time.sleep(self.pause)
        token = [random.randrange(1000, 40000)]
        steps = [
            protocol.Update(i, token, 0, None if n > 1 else "length") for i, n in self._left.items()
        ]
        self._left = {i: n - 1 for i, n in self._left.items() if n > 1}
        data = msgspec.msgpack.encode(protocol.Updates(steps))
        return msgspec.msgpack.decode(data, type=protocol.Updates)


def frontend(bench):
    """The tokens a second that one frontend can carry, by its CPU time."""
    length = round(TOKENS * bench.scale)

    def figure(what, work):
        def run(seed):
            began = time.process_time()
            work()
            return time.process_time() - began

        rate = STREAMS * length / median(*bench.take_turns([run]))
        return Figure(what, f"{rate:,.0f} tokens a second")

    async def count_outputs():
        params = SamplingParams(max_tokens=length, output_kind=RequestOutputKind.DELTA)
        return len([None async for _ in engine.generate("The sea is", params)])

    async def stream_all():
        outputs.extend(await asyncio.gather(*(count_outputs() for _ in range(STREAMS))))

    with patch("samebit.frontend.core_client.startup.Replica", FakeReplica):
        with LLM(SMOL, data_parallel_size=2) as llm:
            prompts, params = ["The sea is"] * STREAMS, SamplingParams(max_tokens=length)
            yield figure("`LLM.generate`", lambda: generate(llm, prompts, params))
        # The pause lets readers keep up, so that no outputs are merged.
        with (
            patch.object(FakeReplica, "pause", 0.1),
            AsyncLLM(SMOL, data_parallel_size=2) as engine,
        ):
            outputs = []
            yield figure("`AsyncLLM`, streaming", lambda: asyncio.run(stream_all()))
    yield Figure("tokens in each streamed output", f"{length * len(outputs) / sum(outputs):.2f}")


BENCHMARKS = (frontend,)
