"""Guesses at a sequence's next tokens. A wrong guess costs time and can change nothing else."""

from typing import Protocol

from samebit.engine_core.protocol import Speculation
from samebit.workers.protocol import MODEL_DRAFT


class Drafter(Protocol):
    def propose(self, limit: int, break_even: float) -> list[int]:
        """Returns up to `limit` tokens, each with a chance above `break_even` of being accepted."""

    def observe(self, token_ids: list[int], num_drafts: int) -> None:
        """Learns from the tokens that the model really chose, in a step with that many drafts."""


class ClaimDrafter:
    """Proposes an output that someone claims, which checks it at the speed of a prefill."""

    def __init__(self, claim: list[int], num_done: int) -> None:
        self._claim = claim
        self._num_done = num_done

    def propose(self, limit: int, break_even: float) -> list[int]:
        # The claim's last token only has to be sampled, not computed.
        return self._claim[self._num_done : min(self._num_done + limit, len(self._claim) - 1)]

    def observe(self, token_ids: list[int], num_drafts: int) -> None:
        self._num_done += len(token_ids)


class NgramDrafter:
    """Proposes what followed the last time that the sequence ended as it does now.

    The longer that match is, the likelier it goes on. Two words recur by accident in any text,
    and twelve mean that it is being copied. So the drafter keeps a chance for each length.
    """

    _USUAL_CHANCES = (0.15, 0.3, 0.45, 0.55, 0.6, 0.7, 0.75, 0.85)  # from a match of one token on
    _LEARNING_RATE = 0.1
    _SEARCHED_PER_TOKEN = 4096  # a longer history is searched less often, to cost no more

    def __init__(self, settings: Speculation, token_ids: list[int], least_gain: float) -> None:
        """`token_ids` grows with the sequence. Drafts must promise over `least_gain` tokens."""
        self._settings, self._token_ids, self._least_gain = settings, token_ids, least_gain
        self._chances = list(self._USUAL_CHANCES)
        self._text = ""  # the tokens up to the last search, each as a character, for `str.rfind`
        self._match_end = self._match_length = 0  # the match's end is the index of the guess
        self._search()

    def propose(self, limit: int, break_even: float) -> list[int]:
        if not self._match_length:
            return []
        count, chance, gain = 0, 1.0, 0.0
        while count < min(limit, self._settings.max_draft_tokens):
            chance *= self._chances[self._rank(self._match_length + count)]
            if chance <= max(break_even, self._settings.least_chance):
                break
            count, gain = count + 1, gain + chance - break_even
        if gain <= self._least_gain:
            return []
        # A match near the end means a loop, which is likely to go round again.
        following = self._token_ids[self._match_end : self._match_end + count]
        return (following * count)[:count]

    def observe(self, token_ids: list[int], num_drafts: int) -> None:
        # A guess counts even if it was not sent, so drafting resumes when it would pay again.
        for token in token_ids:
            if self._match_length:
                rank, is_hit = (
                    self._rank(self._match_length),
                    token == self._token_ids[self._match_end],
                )
                self._chances[rank] += self._LEARNING_RATE * (is_hit - self._chances[rank])
                self._match_end += 1
                self._match_length = self._match_length + 1 if is_hit else 0
        num_new = len(self._token_ids) - len(self._text)
        is_due = num_new * self._SEARCHED_PER_TOKEN >= len(self._text)
        if is_due and self._match_length < self._settings.max_ngram:
            self._search()

    def _rank(self, match_length: int) -> int:
        return min(match_length, len(self._chances)) - 1

    def _search(self) -> None:
        text = self._text = self._text + "".join(map(chr, self._token_ids[len(self._text) :]))
        shortest = max(self._settings.min_ngram, self._match_length + 1)
        for size in range(shortest, min(self._settings.max_ngram, len(text)) + 1):
            if (found := text.rfind(text[-size:], 0, -1)) < 0:
                break
            self._match_end, self._match_length = found + size, size


class ModelDrafter:
    """Says only how many drafts are worth their time. The workers' draft fills them in."""

    _LEARNING_RATE = 0.05
    _USUAL_HIT_RATE = 0.65

    def __init__(self, settings: Speculation, cost: float) -> None:
        """`cost` is a step of the draft model, as a share of one of the model."""
        self._max_drafts, self._cost = settings.max_draft_tokens, cost
        self._hit_rate = self._USUAL_HIT_RATE

    def propose(self, limit: int, break_even: float) -> list[int]:
        count, limit = 0, min(limit, self._max_drafts)
        while count < limit and self._hit_rate ** (count + 1) > break_even + self._cost:
            count += 1
        return [MODEL_DRAFT] * count

    def observe(self, token_ids: list[int], num_drafts: int) -> None:
        hits = [1.0] * (len(token_ids) - 1) + [0.0]
        # With no drafts to learn from, the rate drifts back, so that drafting is tried again.
        for hit in hits[:num_drafts] or [self._USUAL_HIT_RATE]:
            self._hit_rate += self._LEARNING_RATE * (hit - self._hit_rate)
