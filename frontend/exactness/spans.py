"""Parts a result whose weights changed in mid-answer, so that each span is checked under its own.

A span is replayed as it was made: as a request that is resumed with the tokens before it. Those
tokens, with their logprobs and arrays, are another part's to check, and are taken as they are.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samebit.frontend.api.outputs import CompletionOutput, RequestOutput


@dataclass
class Part:
    """The nth span of each choice in which that span has one fingerprint."""

    output: RequestOutput  # under that fingerprint, with each choice cut where its span ends
    starts: list[int]  # by choice
    goes_on: list[bool]  # by choice: whether it was cut, so that its text is another part's

    def align(self, replayed: RequestOutput) -> None:
        """Makes the replay and the claim comparable as whole results."""
        for claimed, true, start, goes_on in zip(
            self.output.outputs, replayed.outputs, self.starts, self.goes_on, strict=True
        ):
            if start and claimed.logprobs is not None and true.logprobs is not None:
                true.logprobs = [*claimed.logprobs[:start], *true.logprobs]
                true.cumulative_logprob = 0.0
                for position, token in zip(true.logprobs, true.token_ids, strict=True):
                    true.cumulative_logprob += position[token].logprob
            for name in ("logits", "hidden_states"):
                rows, true_rows = getattr(claimed, name), getattr(true, name)
                if start and rows is not None and true_rows is not None:
                    setattr(true, name, np.concatenate([rows[:start], true_rows]))
            if goes_on and claimed.token_ids:
                claimed.text = true.text


def is_mixed(output: RequestOutput) -> bool:
    return len({span.fingerprint for choice in output.outputs for span in choice.spans}) > 1


def part(output: RequestOutput) -> list[Part]:
    """Returns parts that together cover the prompt's rows, every token, and each choice's text."""
    choices = sorted(output.outputs, key=lambda choice: choice.index)
    for choice in choices:
        edges = [*(span.start for span in choice.spans), len(choice.token_ids)]
        if edges[0] != 0 or edges != sorted(set(edges)) or {*map(type, edges)} != {int}:
            raise ValueError("its spans do not divide its tokens")
    first = 0, output.fingerprint
    keys = dict.fromkeys((n, span.fingerprint) for c in choices for n, span in enumerate(c.spans))
    if first not in keys:
        raise ValueError("none of its choices begins under its fingerprint")
    no_prompt: dict[str, Any] = dict.fromkeys(
        ("prompt_logprobs", "prompt_logits", "prompt_hidden_states")
    )
    parts = []
    for key in sorted(keys):
        cut, starts, goes_on = zip(*(_cut(c, *key, key == first) for c in choices), strict=True)
        own = replace(output, outputs=list(cut), fingerprint=key[1])
        own = own if key == first else replace(own, **no_prompt)
        own.finished = output.finished and not any(goes_on)
        parts.append(Part(own, list(starts), list(goes_on)))
    return parts


def _cut(
    choice: CompletionOutput, number: int, fingerprint: str, is_first: bool
) -> tuple[CompletionOutput, int, bool]:
    """Returns the choice up to the end of that span, the span's start, and whether more follows."""
    spans = choice.spans[number : number + 2]
    if not choice.spans and is_first:  # it has no tokens
        return replace(choice), 0, False
    if not spans or spans[0].fingerprint != fingerprint:
        return CompletionOutput(choice.index, "", []), 0, True
    if len(spans) == 1:
        return replace(choice, spans=[]), spans[0].start, False
    cut = CompletionOutput(choice.index, "", choice.token_ids[: spans[1].start])
    for name in ("logprobs", "logits", "hidden_states"):
        if (rows := getattr(choice, name)) is not None:
            setattr(cut, name, rows[: spans[1].start])
    return cut, spans[0].start, True
