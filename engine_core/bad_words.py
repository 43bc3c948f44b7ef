"""Bans the token that would complete a bad word, by the same masks that a grammar uses."""

from collections import defaultdict


class BadWords:
    """One request's bad words, shared by its choices. They are looked for in the output only."""

    def __init__(self, words: list[list[int]], vocab_size: int) -> None:
        self._mask_bytes = 4 * -(-vocab_size // 32)
        self._last_ids: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by what precedes
        for *before, last in words:
            self._last_ids[tuple(before)].append(last)
        self._lengths = {len(before) for before in self._last_ids}
        self.reach = max(self._lengths)  # how many tokens of output can matter

    def narrow(self, masks: bytes | None, output: list[int], drafts: list[int]) -> bytes | None:
        """Returns `masks`, one for each sampled row, less the banned tokens. None allows all."""
        tokens = output + drafts
        banned = [
            (row, token)
            for row, end in enumerate(range(len(output), len(tokens) + 1))
            for length in self._lengths
            if length <= end
            for token in self._last_ids.get(tuple(tokens[end - length : end]), ())
        ]
        if not banned:
            return masks
        narrowed = bytearray(masks or b"\xff" * (self._mask_bytes * (1 + len(drafts))))
        for row, token in banned:
            narrowed[row * self._mask_bytes + token // 8] &= ~(1 << token % 8)
        return bytes(narrowed)
