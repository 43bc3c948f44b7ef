"""A worker whose "model" is a hash of the tokens so far."""

import zlib
from collections import deque

from samebit.engine_core.core import serve
from samebit.engine_core.protocol import CoreConfig, GetStats, Reply, Shutdown, Updates
from samebit.workers.protocol import (
    MODEL_DRAFT,
    CheckpointError,
    Extras,
    KVPool,
    ModelInfo,
    StepResult,
    TokenScores,
    WorkerConfig,
    WorkerInfo,
)

VOCAB_SIZE = 4  # small, so that prefixes are shared and n-gram drafts are often right
POISON = 99  # a prompt token that makes its request fail


def state_of(cells):
    return zlib.crc32(repr(list(cells)).encode())


def cells_of(token_ids):
    """What the KV cache should hold: like real keys, each cell depends on all before it."""
    cells = []
    for token in token_ids:
        cells.append(state_of([cells[-1:], token]))
    return cells


def next_token(cells):
    return state_of(cells) % VOCAB_SIZE


class FakeExecutor:
    """Checks that pools and states hold the right cell at every position that a row reads."""

    def __init__(
        self,
        *,
        seqs=4,
        budget=16,
        block_size=4,
        blocks=64,
        depth=1,
        is_encoder=False,
        windows=(None,),
        states=0,
        draft_layer=False,
    ):
        sizes = blocks if isinstance(blocks, list) else [blocks] * len(windows)
        model = ModelInfo(
            architecture="Fake",
            dtype="float32",
            vocab_size=VOCAB_SIZE,
            hidden_size=1,
            max_model_len=budget if is_encoder else 1000,
            is_encoder=is_encoder,
            tasks=("generate", "embed"),
        )
        self.info = WorkerInfo(
            model=model,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            block_size=block_size,
            kv_pools=() if is_encoder else tuple(map(KVPool, windows, sizes)),
            num_states=states,
            pipeline_depth=depth,
            cpu_isa="fake",
            weight_bytes=0,
            draft_weight_bytes=int(draft_layer),
            settings_digest="settings",
            tensor_digests={"a": "1", "b": "2"},
        )
        self.infos = [self.info]
        self.steps = []
        self.deepest = 0
        self._admits, self._tokens, self._tables, self._cache = {}, {}, {}, {}
        self._states, self._results = {}, deque()
        self._layer_cache, self._sampled_from = {}, {}

    def submit(self, step):
        assert 0 < sum(step.counts) <= self.info.max_num_batched_tokens
        assert min(step.counts) > 0
        assert len(set(step.slots)) == len(step.slots)
        self.steps.append(step)
        for admit in step.admits:
            assert 0 <= admit.slot < self.info.max_num_seqs
            self._admits[admit.slot] = admit
            self._tokens[admit.slot] = dict(enumerate(admit.token_ids))
            self._tables[admit.slot] = {}  # by pool and index
            self._sampled_from[admit.slot] = []
        for pool, slot, index, block in step.block_writes:
            assert 0 <= block < self.info.kv_pools[pool].num_blocks
            self._tables[slot][pool, index] = block
        entries = list(zip(step.slots, step.starts, step.counts, strict=True))
        for index, (slot, start, count) in enumerate(entries):
            if MODEL_DRAFT in (drafts := step.drafts.get(index, [])):
                drafts[:] = self._draft(slot, start + count - len(drafts), len(drafts))
            self._tokens[slot] |= enumerate(drafts, start + count - len(drafts))
            cells = self._cells(slot, start + count)
            for pool in range(len(self.info.kv_pools)):
                for position in range(start, start + count):
                    self._cache[self._place(pool, slot, position)] = cells[position]
        self._carry_states(step, entries)
        result = StepResult(step_id=step.step_id, token_ids=[])
        for index, entry in enumerate(entries):
            self._read(step, index, *entry, result)
        self._results.append(result)
        self.deepest = max(self.deepest, len(self._results))

    def collect(self):
        return self._results.popleft()

    def update_weights(self, folder):
        if folder == "bad":
            raise CheckpointError("no such tensor")
        return {"a": folder}

    def _draft(self, slot, first, count):
        """As a draft layer, whose cell depends on the next token too. Each third guess fails."""
        tokens = [self._tokens[slot][position] for position in range(first)]
        cells = cells_of(tokens[:-1])
        assert cells[-1] in self._sampled_from[slot]
        for position, cell in enumerate(cells):
            assert self._layer_cache[self._place(0, slot, position)] == (cell, tokens[position + 1])
        for position in range(first, first + count):
            self._layer_cache[self._place(0, slot, position - 1)] = "a guess"
            tokens.append((next_token(cells_of(tokens)) + (position % 3 == 0)) % VOCAB_SIZE)
        return tokens[first:]

    def _carry_states(self, step, entries):
        assert len(step.state_reads) == (len(entries) if self.info.num_states else 0)
        readers = {}
        for index, state in enumerate(step.state_reads):
            slot, start, _ = entries[index]
            if start:
                assert self._states[state] == self._cells(slot, start)[-1]
                readers.setdefault(state, set()).add(index)
        assert len({state for *_, state in step.state_writes}) == len(step.state_writes)
        assert len({write[:2] for write in step.state_writes}) == len(step.state_writes)
        for index, position, state in step.state_writes:
            slot, start, count = entries[index]
            assert start < position <= start + count and 0 <= state < self.info.num_states
            assert readers.get(state, {index}) == {index}
            self._states[state] = self._cells(slot, position)[-1]

    def _cells(self, slot, end):
        return cells_of(self._tokens[slot][position] for position in range(end))

    def _place(self, pool, slot, position):
        index, offset = divmod(position, self.info.block_size)
        return pool, self._tables[slot][pool, index], offset

    def _read(self, step, index, slot, start, count, result):
        admit, end = self._admits[slot], start + count
        cells = self._cells(slot, end)
        for pool, spec in enumerate(self.info.kv_pools):
            for position in range(max(start - spec.window + 1, 0) if spec.window else 0, end):
                assert self._cache[self._place(pool, slot, position)] == cells[position]
        first = end - step.num_samples[index]
        sampled = [next_token(cells[: position + 1]) for position in range(first, end)]
        self._tokens[slot] |= enumerate(sampled, first + 1)
        if self.info.draft_weight_bytes:
            self._sampled_from[slot] = cells[first:] or self._sampled_from[slot]
            for position in range(start, end):
                following = self._tokens[slot].get(position + 1)
                self._layer_cache[self._place(0, slot, position)] = cells[position], following
        drafts = step.drafts.get(index, [])
        num_right = next((i for i, d in enumerate(drafts) if d != sampled[i]), len(drafts))
        result.token_ids.append(sampled[: num_right + 1])
        rows = range(max(start, admit.outputs.prompt_from), min(end, admit.num_prompt_tokens))
        if admit.outputs.reads_prompt_rows and rows:
            scores = [TokenScores([state_of(cells[: row + 1])], [], []) for row in rows]
            result.extras[index] = Extras(num_prompt_rows=len(rows), prompt_logprobs=scores)
        if POISON in admit.token_ids[start:end]:
            result.errors[index] = "poisoned"


class ScriptedLink:
    """Hands over one list of messages a turn, then waits until the core is idle and ends it."""

    def __init__(self, turns):
        self._turns = deque(turns)
        self._turns_left = 20_000
        self.sent = []

    def receive(self, timeout):
        self._turns_left -= 1
        assert self._turns_left, "the core makes no progress"
        if self._turns and (self._turns[0] is not WHEN_IDLE or timeout is None):
            return self._turns.popleft() or []
        return [GetStats(-1), Shutdown()] if timeout is None else []

    def send(self, message):
        self.sent.append(message)

    @property
    def replies(self):
        return [message for message in self.sent if isinstance(message, Reply)]

    @property
    def updates(self):
        return [u for message in self.sent if isinstance(message, Updates) for u in message.updates]

    def tokens(self, request_id):
        return [t for update in self.updates if update.id == request_id for t in update.token_ids]

    def last(self, request_id):
        return [update for update in self.updates if update.id == request_id][-1]


WHEN_IDLE = None  # a turn that passes only once all open requests have ended


def run_core(executor, turns, **config):
    link = ScriptedLink(turns)
    worker = WorkerConfig(model="fake", draft_layer_tokens=4 * executor.info.draft_weight_bytes)
    serve(CoreConfig(worker=worker, **config), link, executor)
    return link
