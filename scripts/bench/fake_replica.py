"""A replica whose tokens cost nothing. As a program, this is `samebit` on such replicas.

It imports nothing from scripts/ or tests/, so that another checkout's Python can run it.
"""

import asyncio
import random
from queue import Empty, SimpleQueue
from unittest.mock import patch

import msgspec
import uvloop

from samebit.engine_core import protocol
from samebit.frontend.cli import main
from samebit.workers.protocol import ModelInfo

_FILLING_SECONDS = 0.5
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

    readers = None  # their event loop: a step waits for it, so that no outputs are merged

    def __init__(self, config, **options):
        self._inbox, self._left, self._is_filling = SimpleQueue(), {}, True
        self._inbox.put(READY)
        self.send = self._inbox.put

    def wake(self):
        self._inbox.put(None)

    def close(self):
        pass

    def receive(self):
        while self._is_filling or not self._inbox.empty():
            try:  # the first step waits for all requests of a round
                message = self._inbox.get(timeout=_FILLING_SECONDS)
            except Empty:
                self._is_filling = not self._left
                continue
            match message:
                case protocol.Add(requests):
                    self._left |= {c.id: r.max_tokens for r in requests for c in r.choices}
                case protocol.GetStats(call_id):
                    return protocol.Reply(call_id, protocol.CoreStats(), "")
                case _:
                    return message
        if self.readers:
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self.readers).result()
        token = [random.randrange(1000, 40000)]
        steps = [
            protocol.Update(i, token, 0, None if n > 1 else "length") for i, n in self._left.items()
        ]
        self._left = {i: n - 1 for i, n in self._left.items() if n > 1}
        self._is_filling = not self._left
        data = msgspec.msgpack.encode(protocol.Updates(steps))
        return msgspec.msgpack.decode(data, type=protocol.Updates)


def faking():
    return patch("samebit.frontend.core_client.startup.Replica", FakeReplica)


async def keeping_up(readers):
    """Runs a coroutine, whose loop the replicas then wait for."""
    with patch.object(FakeReplica, "readers", asyncio.get_running_loop()):
        return await readers


if __name__ == "__main__":
    run = uvloop.run
    with faking(), patch("uvloop.run", lambda server: run(keeping_up(server))):
        main()
