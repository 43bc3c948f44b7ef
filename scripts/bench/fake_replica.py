"""A replica whose tokens cost nothing. As a program, this is `samebit` on such replicas.

It imports nothing from scripts/ or tests/, so that another checkout's Python can run it.
"""

import random
import time
from queue import SimpleQueue
from unittest.mock import patch

import msgspec

from samebit.engine_core import protocol
from samebit.frontend.cli import main
from samebit.workers.protocol import ModelInfo

STREAMING_PAUSE = 0.04  # seconds: readers keep up, so that no outputs are merged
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


def faking(pause=0.0):
    """Engines that start meanwhile get fake replicas, which rest so long before each step."""
    paused = type("FakeReplica", (FakeReplica,), {"pause": pause})
    return patch("samebit.frontend.core_client.startup.Replica", paused)


if __name__ == "__main__":
    with faking(STREAMING_PAUSE):
        main()
