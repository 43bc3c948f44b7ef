"""SHA-256 of many messages side by side, which with AVX-512 is several times hashlib's speed."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from samebit.kernels.cpu import _native
from samebit.kernels.dtypes import HostArray

IS_AVAILABLE = hasattr(_native, "sha256_blocks")
NUM_LANES = 16
_BLOCK_BYTES = 64
_INITIAL_STATE = np.frombuffer(
    bytes.fromhex("6a09e667bb67ae853c6ef372a54ff53a510e527f9b05688c1f83d9ab5be0cd19"), ">u4"
)


def hex_digests(messages: Sequence[Iterable[HostArray]]) -> list[str]:
    """Each message is the bytes of its arrays. The lanes stay full if the longest come first."""
    digests = [""] * len(messages)
    waiting = list(enumerate(messages))[::-1]
    state = np.zeros((8, NUM_LANES), np.uint32)
    running: dict[int, tuple[int, Iterator[HostArray]]] = {}  # by lane
    unhashed: dict[int, HostArray] = {}
    while waiting or running:
        for lane in range(NUM_LANES):
            if waiting and lane not in running:
                index, message = waiting.pop()
                running[lane] = index, (blocks := _padded(message))
                state[:, lane], unhashed[lane] = _INITIAL_STATE, next(blocks)
        shortest = min(unhashed.values(), key=len)  # which idle lanes hash too
        lanes = [unhashed.get(lane, shortest) for lane in range(NUM_LANES)]
        _native.sha256_blocks(state, lanes, len(shortest))
        for lane, (index, blocks) in list(running.items()):
            rest = unhashed.pop(lane)[len(shortest) :]
            if (more := rest if len(rest) else next(blocks, None)) is not None:
                unhashed[lane] = more
            else:
                digests[index] = state[:, lane].astype(">u4").tobytes().hex()
                del running[lane]
    return digests


def _padded(message: Iterable[HostArray]) -> Iterator[HostArray]:
    """Runs of whole blocks, the last of which ends with the message's length."""
    size, rest = 0, np.empty(0, np.uint8)
    for array in message:
        size += array.nbytes
        data = array.reshape(-1).view(np.uint8)
        data = np.concatenate([rest, data]) if len(rest) else data
        whole = len(data) - len(data) % _BLOCK_BYTES
        yield data[:whole]
        rest = data[whole:]
    ending = b"\x80" + bytes((-size - 9) % _BLOCK_BYTES) + (8 * size).to_bytes(8, "big")
    yield np.frombuffer(rest.tobytes() + ending, np.uint8)
