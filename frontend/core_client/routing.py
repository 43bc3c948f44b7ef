"""Chooses a replica for each request. All give the same bits, so only speed is at stake."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from samebit.engine_core.protocol import CoreConfig, Ready
from samebit.frontend.core_client.crash_policy import OpenSequence
from samebit.frontend.results.request_state import RequestState

# Each request brings a core its own copy of what a call's prompts share here, such as a schema.
_MAX_CORE_BYTES = 256 << 20
# With several replicas, what lies beyond this many batches waits for the first with room.
_BATCHES_AHEAD = 3
_CHUNK_TOKENS = 32
# A cached prefix of this many chunks is worth sharing a replica with one more sequence.
_CHUNKS_PER_SEQUENCE = 4
# Sharing a replica with this many more sequences is better than taking a slot on another.
_SEQUENCES_PER_SLOT = 4


class ReplicaState(Enum):
    STARTING = auto()  # a core is being launched, is loading, or is catching up on weight updates
    READY = auto()
    ASLEEP = auto()
    GIVEN_UP = auto()  # it is still tried now and then, but nobody waits for it


@dataclass(eq=False)
class ReplicaLoad:
    """One replica's state, and the sequences that it has been given."""

    index: int
    state: ReplicaState = ReplicaState.READY
    sent: dict[int, OpenSequence] = field(default_factory=dict)  # by id, oldest first
    to_abort: list[int] = field(default_factory=list)
    adapters: Counter[str] = field(default_factory=Counter)  # sent sequences, by digest
    num_suspects: int = 0
    num_bytes: int = 0
    # Chained hashes of its recent prompts, oldest first: a guess at its prefix cache.
    prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)
    last_turn: int = 0

    @property
    def is_ready(self) -> bool:
        return self.state is ReplicaState.READY

    def count_adapter(self, sequence: OpenSequence, change: int) -> None:
        if digest := sequence.state.adapter_digest:
            self.adapters[digest] += change
            if not self.adapters[digest]:
                del self.adapters[digest]

    def clear(self) -> None:
        self.adapters.clear()
        self.sent, self.to_abort, self.prefixes = {}, [], OrderedDict()
        self.num_suspects = self.num_bytes = 0


class Router:
    def __init__(self, config: CoreConfig, ready: Ready, max_waiting: int) -> None:
        self.loads = [ReplicaLoad(index) for index in range(config.num_replicas)]
        self._room = ready.max_num_seqs + max_waiting
        self._max_chunks = 0  # that a replica's prefix cache can hold
        self._num_slots = config.worker.max_loras
        self._turn = 0
        if config.num_replicas > 1:
            self._room = min(self._room, _BATCHES_AHEAD * ready.max_num_seqs)
            num_blocks = (ready.num_blocks or 0) if config.enable_prefix_caching else 0
            self._max_chunks = num_blocks * config.worker.block_size // _CHUNK_TOKENS

    def choose(self, sequence: OpenSequence) -> ReplicaLoad | None:
        """Prefers a replica with a slot for the adapter, a cached prefix and little to do."""
        if not (loads := [load for load in self.loads if self._has_room(load, sequence)]):
            return None
        hashes = _chunk_hashes(sequence.state) if self._max_chunks else []
        digest = sequence.state.adapter_digest

        def cost(load: ReplicaLoad) -> tuple[int, int, int]:
            is_new = bool(digest) and digest not in load.adapters
            slots_short = max(len(load.adapters) + is_new - self._num_slots, 0) if digest else 0
            num_cached = sum(1 for _ in takewhile(load.prefixes.__contains__, hashes))
            work = _CHUNKS_PER_SEQUENCE * (len(load.sent) + _SEQUENCES_PER_SLOT * is_new)
            return slots_short, work - num_cached, load.last_turn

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
        start = end - _CHUNK_TOKENS
        tiles = (tile.digest for tile in state.tiles if start <= tile.start < end)
        hashes.append(chain := hash((chain, *tokens[start:end], *tiles)))
    return hashes
