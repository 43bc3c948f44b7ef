"""Guesses at a sequence's next tokens. A wrong guess costs time and can change nothing else."""

from typing import Protocol

from samebit.engine_core.protocol import Speculation
from samebit.workers.protocol import MODEL_DRAFT


class Drafter(Protocol):
    def propose(self, limit: int, break_even: float) -> list[int]:
        """Returns up to `limit` tokens, each with a chance above `break_even` of being accepted."""

    def observe(self, token_ids: list[int]) -> None:
        """Learns from the tokens that the model really chose."""


class ClaimDrafter:
    """Proposes an output that someone claims, which checks it at the speed of a prefill."""

    def __init__(self, claim: list[int], num_done: int) -> None:
        self._claim = claim
        self._num_done = num_done

    def propose(self, limit: int, break_even: float) -> list[int]:
        # The claim's last token only has to be sampled, not computed.
        return self._claim[self._num_done : min(self._num_done + limit, len(self._claim) - 1)]

    def observe(self, token_ids: list[int]) -> None:
        self._num_done += len(token_ids)


class NgramDrafter:
    """Proposes what followed the last time that the sequence ended as it does now."""

    _LEARNING_RATE = 0.2

    def __init__(self, settings: Speculation, token_ids: list[int]) -> None:
        self._settings = settings
        self._history = _as_text(token_ids)
        self._guess: list[int] = []
        self._hit_rate = 0.5

    def propose(self, limit: int, break_even: float) -> list[int]:
        self._guess = self._continuation()
        return self._guess[: _worthwhile(self._hit_rate, break_even, max(0, limit))]

    def observe(self, token_ids: list[int]) -> None:
        # A guess counts even if it was not sent, so drafting resumes when it would pay again.
        for guessed, chosen in zip(self._guess, token_ids, strict=False):
            self._hit_rate += self._LEARNING_RATE * ((guessed == chosen) - self._hit_rate)
        self._guess = []
        self._history += _as_text(token_ids)

    def _continuation(self) -> list[int]:
        history, start = self._history, None
        for size in range(self._settings.min_ngram, self._settings.max_ngram + 1):
            found = history.rfind(history[-size:], 0, -1)
            if found < 0:
                break
            start = found + size
        if start is None:
            return []
        # A match near the end means a loop, which is likely to go round again.
        wanted = self._settings.max_draft_tokens
        following = history[start : start + wanted]
        return [ord(following[i % len(following)]) for i in range(wanted)]


class ModelDrafter:
    """Says only how many drafts are worth their time. The workers' draft model fills them in."""

    _LEARNING_RATE = 0.05
    _USUAL_HIT_RATE = 0.65

    def __init__(self, settings: Speculation, cost: float) -> None:
        """`cost` is a step of the draft model, as a share of one of the model."""
        self._max_drafts, self._cost = settings.max_draft_tokens, cost
        self._num_proposed = 0
        self._hit_rate = self._USUAL_HIT_RATE

    def propose(self, limit: int, break_even: float) -> list[int]:
        limit = min(limit, self._max_drafts)
        self._num_proposed = _worthwhile(self._hit_rate, break_even + self._cost, limit)
        return [MODEL_DRAFT] * self._num_proposed

    def observe(self, token_ids: list[int]) -> None:
        hits = [1.0] * (len(token_ids) - 1) + [0.0]
        # With no drafts to learn from, the rate drifts back, so that drafting is tried again.
        for hit in hits[: self._num_proposed] or [self._USUAL_HIT_RATE]:
            self._hit_rate += self._LEARNING_RATE * (hit - self._hit_rate)


def _worthwhile(hit_rate: float, break_even: float, limit: int) -> int:
    """Returns how many drafts in a row have a chance above `break_even`."""
    length = 0
    while length < limit and hit_rate ** (length + 1) > break_even:
        length += 1
    return length


def _as_text(token_ids: list[int]) -> str:
    """Spells each token as one character, so that `str.rfind` can do the search."""
    return "".join(map(chr, token_ids))
