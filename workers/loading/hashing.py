"""The SHA-256 of each tensor's contents, which is its part of the fingerprint."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from samebit.kernels.dtypes import FloatType, HostArray
from samebit.workers.loading.tensors import Tensor

_Hash = Callable[[Sequence[Iterable[HostArray]]], list[str]]
_LANES = 16


def hashing_jobs(
    tensors: Mapping[str, tuple[Tensor, FloatType]], num_threads: int
) -> list[Callable[[], dict[str, str]]]:
    """Work for a pool of threads, the longest first. Each job returns digests by name."""

    def run(hash_all: _Hash, names: list[str]) -> dict[str, str]:
        contents = [tensors[name][0].contents(tensors[name][1]) for name in names]
        return dict(zip(names, hash_all(contents), strict=True))

    sizes = {name: math.prod(tensor.shape) for name, (tensor, _) in tensors.items()}
    names = sorted(sizes, key=sizes.__getitem__, reverse=True)
    if (in_lanes := _in_lanes()) is None:
        return [partial(run, _one_by_one, [name]) for name in names]
    # A tensor that is far longer than its lane's share would leave the other lanes idle.
    limit = 2 * sum(sizes.values()) // (_LANES * num_threads)
    long, short = [n for n in names if sizes[n] > limit], [n for n in names if sizes[n] <= limit]
    return [
        *(partial(run, _one_by_one, [name]) for name in long),
        *(partial(run, in_lanes, short[i::num_threads]) for i in range(num_threads)),
    ]


def _one_by_one(messages: Sequence[Iterable[HostArray]]) -> list[str]:
    digests = [hashlib.sha256() for _ in messages]
    for digest, message in zip(digests, messages, strict=True):
        for array in message:
            digest.update(array.data)
    return [digest.hexdigest() for digest in digests]


def _in_lanes() -> _Hash | None:
    try:
        from samebit.kernels.cpu import sha256
    except ImportError:  # a GPU host need not build the CPU library
        return None
    return sha256.hex_digests if sha256.IS_AVAILABLE else None
