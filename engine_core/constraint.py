"""One sequence's token masks. They, and any failure, depend on its output so far and nothing else.

llguidance counts only work that its lexer has not cached, so whether a mask is within the budget
depends on all that the lexer has done. Each sequence therefore has a matcher of its own, which
always does the same: one mask, one token of the output, one mask, and so on, after a crash too.
Drafts are tried on a second matcher, whose failure costs only the drafts.
"""

from collections.abc import Callable, Collection
from contextlib import suppress

from samebit.engine_core.grammar import GrammarError, Matcher


class Constraint:
    def __init__(
        self, compile_matcher: Callable[[], Matcher], vocab_size: int, eos: Collection[int]
    ) -> None:
        self.eos_token_ids = frozenset(eos)
        self.token_ids: list[int] = []  # the output, as far as it has been consumed
        self._compile = compile_matcher
        self._mask_bytes = -(-vocab_size // 32) * 4
        self._matcher = compile_matcher()
        self._masks = [self._mask(self._matcher)]  # before each draft, and after the last
        self._drafts: list[int] = []
        self._second: Matcher | None = None  # the matcher for drafts
        self._second_length = 0  # output tokens that it has consumed
        self._ahead: Matcher | None = None  # a copy that has consumed the drafts too

    def masks(self, max_drafts: int) -> tuple[list[int], bytes]:
        """Returns the drafts that the grammar allows, and a mask for each sampled row."""
        return self._drafts[:max_drafts], b"".join(self._masks[: max_drafts + 1])

    def allows(self, token: int, num_drafts: int) -> bool:
        """Whether `token` may follow the output and that many of the drafts."""
        return bool(self._masks[num_drafts][token // 8] >> token % 8 & 1)

    def advance(self, token: int) -> None:
        self.token_ids.append(token)
        self._matcher.consume(token)
        if self._drafts[:1] == [token]:
            del self._drafts[0], self._masks[0]
        else:
            self._forget_drafts()
        self._masks[0] = self._mask(self._matcher)

    def draft(self, guess: list[int]) -> None:
        """Makes masks for as much of `guess` as is allowed, and reuses those that still apply."""
        if self._ahead is None or guess[: len(self._drafts)] != self._drafts:
            self._forget_drafts()
        with suppress(GrammarError):  # only a token that is really chosen may fail the request
            for token in guess[len(self._drafts) :]:
                if token in self.eos_token_ids or not self.allows(token, len(self._drafts)):
                    return
                ahead, self._ahead = self._ahead or self._second_at_output().copy(), None
                ahead.consume(token)
                self._masks.append(self._mask(ahead))
                self._drafts.append(token)
                self._ahead = ahead

    def _forget_drafts(self) -> None:
        self._drafts, self._masks, self._ahead = [], self._masks[:1], None

    def _second_at_output(self) -> Matcher:
        self._second = self._second or self._compile()
        for token in self.token_ids[self._second_length :]:
            self._second.consume(token)
        self._second_length = len(self.token_ids)
        return self._second

    def _mask(self, matcher: Matcher) -> bytes:
        return matcher.mask()[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
