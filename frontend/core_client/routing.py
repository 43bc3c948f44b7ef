"""Chooses a replica for each request. All give the same bits, so only speed is at stake."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile

from samebit.frontend.core_client.crash_policy import OpenSequence
from samebit.frontend.results.request_state import RequestState

# Each request brings a core its own copy of what a call's prompts share here, such as a schema.
_MAX_CORE_BYTES = 256 << 20
# With several replicas, what lies beyond this many batches stays here, for the first with room.
_BATCHES_AHEAD = 3
_CHUNK_TOKENS = 32
# A cached prefix of this many chunks is worth sharing a replica with one more sequence.
_CHUNKS_PER_SEQUENCE = 4


@dataclass(eq=False)
class ReplicaLoad:
    """What one replica has been given."""

    index: int
    is_ready: bool = True
    sent: dict[int, OpenSequence] = field(default_factory=dict)  # by id, oldest first
    to_abort: list[int] = field(default_factory=list)
    num_suspects: int = 0
    num_bytes: int = 0
    # Chained hashes of its recent prompts, oldest first: a guess at its prefix cache.
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    last_turn: int = 0

    def clear(self) -> None:
        self.sent, self.to_abort, self.prefixes = {}, [], OrderedDict()
        self.num_suspects = self.num_bytes = 0


class Router:
    def __init__(
        self, num_replicas: int, max_num_seqs: int, max_waiting: int, cached_tokens: int
    ) -> None:
        """`cached_tokens` is what each replica's prefix cache can hold."""
        self.loads = [ReplicaLoad(index) for index in range(num_replicas)]
        self._room = max_num_seqs + max_waiting
        self._max_chunks = 0
        self._turn = 0
        if num_replicas > 1:
            self._room = min(self._room, _BATCHES_AHEAD * max_num_seqs)
            self._max_chunks = cached_tokens // _CHUNK_TOKENS

    def choose(self, sequence: OpenSequence) -> ReplicaLoad | None:
        """The one with the most of its prompt cached and the least to do. None: all are full."""
        if not (loads := [load for load in self.loads if self._has_room(load, sequence)]):
            return None
        hashes = _chunk_hashes(sequence.state) if self._max_chunks else []

        def cost(load: ReplicaLoad) -> tuple[int, int]:
            num_cached = sum(1 for _ in takewhile(load.prefixes.__contains__, hashes))
            return _CHUNKS_PER_SEQUENCE * len(load.sent) - num_cached, load.last_turn

        best = min(loads, key=cost)
        self._turn = best.last_turn = self._turn + 1
        for chunk in reversed(hashes):  # so that a prefix outlives what follows it
            best.prefixes[chunk] = None
            best.prefixes.move_to_end(chunk)
        while len(best.prefixes) > self._max_chunks:
            best.prefixes.popitem(last=False)
        return best

    def forget_prefixes(self) -> None:
        for load in self.loads:
            load.prefixes.clear()

    def _has_room(self, load: ReplicaLoad, sequence: OpenSequence) -> bool:
        room = 1 if sequence.is_suspect or load.num_suspects else self._room
        return load.is_ready and len(load.sent) < room and load.num_bytes < _MAX_CORE_BYTES


def _chunk_hashes(state: RequestState) -> list[int]:
    tokens, hashes = state.prompt_token_ids, []
    chain = hash((state.cache_salt, state.adapter_digest))
    for end in range(_CHUNK_TOKENS, len(tokens), _CHUNK_TOKENS):
        hashes.append(chain := hash((chain, *tokens[end - _CHUNK_TOKENS : end])))
    return hashes
