"""One choice's state inside the core, and the rules that end it."""

import sys
from functools import cached_property

from msgspec.structs import replace

from samebit.engine_core.bad_words import BadWords
from samebit.engine_core.blocks import hash_block
from samebit.engine_core.constraint import Constraint
from samebit.engine_core.drafts import Drafter
from samebit.engine_core.kv_cache import Allocation
from samebit.engine_core.protocol import Choice, CoreRequest, FinishReason
from samebit.workers.protocol import Adapter, Admit, Outputs, Tile

# A step's results are held whole in each process, and every other request waits for them.
_MAX_STEP_LOGPROBS = 1 << 19
_MAX_STEP_LOGIT_ROWS = 128


def _max_step_rows(outputs: Outputs) -> int:
    """Returns how many of a sequence's positions one step may take, given what each returns."""
    most = _MAX_STEP_LOGIT_ROWS if outputs.prompt_logits else sys.maxsize
    if outputs.prompt_logprobs is not None:
        num_entries = 1 + outputs.prompt_logprobs + len(outputs.logprob_token_ids)
        most = min(most, max(1, _MAX_STEP_LOGPROBS // num_entries))
    return most


class Sequence:
    def __init__(
        self,
        request: CoreRequest,
        choice: Choice,
        root_hash: bytes,
        block_size: int,
        adapter: Adapter | None = None,
        lookahead: int = 0,
    ) -> None:
        """A position's cache also depends on `lookahead` later tokens, as a draft layer's does."""
        self.id = choice.id
        self.request = request
        self.choice = choice
        self.adapter = adapter
        self.num_prompt_tokens = len(request.prompt_token_ids)
        self.constraint: Constraint | None = None
        self.bad_words: BadWords | None = None
        self.awaits_mask = False  # while its constraint is with another thread
        self.drafter: Drafter | None = None
        self.drafts: list[int] = []  # worth trying after the confirmed tokens
        self.allocation: Allocation | None = None
        self.num_cached_tokens: int | None = None  # at its first admission
        self.scheduled_time: float | None = None  # of that admission, until an update has told it
        self.prompt_from = request.outputs.prompt_from
        self._outputs = request.outputs
        if choice.index and request.outputs.reads_prompt_rows:
            self._outputs = replace(
                self._outputs, prompt_logprobs=None, prompt_logits=False, prompt_hidden_states=False
            )
        runs = (run for tile in request.tiles if tile.sees_ahead for run in tile.runs)
        self._whole_runs = [range(first, first + length) for first, length in runs]
        self.max_step_rows = max([_max_step_rows(self._outputs), *map(len, self._whole_runs)])
        self._hashes = [root_hash]
        self._block_size, self._lookahead = block_size, lookahead

    @cached_property
    def token_ids(self) -> list[int]:
        """The confirmed tokens. The list is made late, so waiting choices share one prompt."""
        return self.request.prompt_token_ids + self.choice.token_ids

    @cached_property
    def tiles(self) -> list[Tile]:
        """Its tiles, under digests that only those share who may share its blocks."""
        root = self._hashes[0]
        return [replace(t, digest=hash_block(root, [], t.digest)) for t in self.request.tiles]

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_tokens_left(self) -> int:
        return self.request.max_tokens - self.num_output_tokens

    @property
    def has_masks(self) -> bool:
        return self.request.grammar is not None or self.bad_words is not None

    def without_bad_words(self, masks: bytes | None, drafts: list[int]) -> bytes | None:
        if self.bad_words is None:
            return masks
        start = max(self.num_prompt_tokens, len(self.token_ids) - self.bad_words.reach)
        return self.bad_words.narrow(masks, self.token_ids[start:], drafts)

    def num_unscheduled(self, allocation: Allocation) -> int:
        """Returns how many positions could be computed now."""
        if self.awaits_mask:
            return 0
        in_flight = allocation.num_in_flight
        # Masks and drafts follow from a token's value, so they have to wait for it.
        if in_flight and (self.has_masks or self.drafts or in_flight >= self.num_tokens_left):
            return 0
        return len(self.token_ids) + in_flight - allocation.num_scheduled

    def run_at(self, position: int) -> range:
        """Returns the positions around this one between which no chunk may end."""
        runs = (run for run in self._whole_runs if position in run)
        return next(runs, range(position, position + 1))

    def num_final(self, allocation: Allocation) -> int:
        """Returns how many positions are scheduled with confirmed tokens, and so are final."""
        return min(allocation.num_scheduled, len(self.token_ids) - self._lookahead)

    def num_skippable(self) -> int:
        """Returns how many leading positions no output needs, so that the cache may give them."""
        if self.request.pooling is not None:
            return 0
        if self._outputs.reads_prompt_rows and self.prompt_from < self.num_prompt_tokens:
            return self.prompt_from
        return len(self.token_ids) - 1

    def block_hash(self, index: int) -> bytes:
        size = self._block_size
        while (known := len(self._hashes) - 1) <= index:
            tokens = self.token_ids[known * size : (known + 1) * size + self._lookahead]
            tiles = [(t.digest, t.runs) for t in self.request.tiles if t.start // size == known]
            described = ascii(tiles).encode() if tiles else b""
            self._hashes.append(hash_block(self._hashes[-1], tokens, described))
        return self._hashes[index + 1]

    def num_shared(self, other: "Sequence") -> int:
        """Returns how many leading positions, in whole blocks, `other` could share."""
        end = min(len(self.token_ids) - self._lookahead, other.num_skippable()) // self._block_size
        differing = (i for i in range(end) if self.block_hash(i) != other.block_hash(i))
        return next(differing, end) * self._block_size

    def admit(self, slot: int, adapter_slot: int) -> Admit:
        request = self.request
        return Admit(
            slot=slot,
            token_ids=list(self.token_ids),
            num_prompt_tokens=self.num_prompt_tokens,
            sampling=replace(request.sampling, choice=self.choice.index),
            outputs=replace(self._outputs, prompt_from=self.prompt_from),
            pooling=request.pooling,
            adapter_slot=adapter_slot,
            tiles=[replace(tile, pixels=b"") for tile in self.tiles],
        )

    def extend(self, token_ids: list[int]) -> tuple[list[int], FinishReason | None]:
        """Takes sampled tokens up to the first that ends the request, and returns those."""
        for index, token in enumerate(token_ids):
            self.token_ids.append(token)
            if reason := self._finish_reason(token, index):
                return token_ids[: index + 1], reason
        return token_ids, None

    def _finish_reason(self, token: int, num_drafts: int) -> FinishReason | None:
        if self.request.sampling.forced_token_ids:
            if self.constraint is not None and not self.constraint.allows(token, num_drafts):
                return "diverged"
        elif token in self.request.sampling.stop_token_ids:
            return "stop"
        # A finished grammar allows nothing more, whether or not the request ignores EOS.
        if self.constraint is not None and token in self.constraint.eos_token_ids:
            return "stop"
        if not self.num_tokens_left:
            return "length"
        claim, count = self.choice.expected_token_ids, self.num_output_tokens
        if claim is not None and (count >= len(claim) or token != claim[count - 1]):
            return "diverged"
        return None
