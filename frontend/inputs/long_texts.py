"""Finds that a text has too many tokens, at a cost that depends on the limit and not on the text.

A cut changes only the tokens near it. So the tokens of a text's windows, less an allowance for each
seam, are a lower bound on the tokens of the whole.
"""

from samebit.frontend.model.literal_text import LiteralTokenizer
from samebit.frontend.model.tokenizer import Codec

# A multiple of every short period, so that a run of digits or of one letter is cut in step.
_WINDOW_CHARS = 2**9 * 3 * 5
_TOKENS_PER_SEAM = 128  # WordPiece reads a word of over 100 characters as one unknown token
_CHEAP_CHARS = 4 * _WINDOW_CHARS


def enough_of(
    codec: Codec | LiteralTokenizer, text: str, num_tokens: int, *, from_end: bool
) -> str | None:
    """A part of `text` whose first or last `num_tokens` tokens are those of the whole.

    It has more tokens than that. None if the text is about as cheap to tokenize whole.
    """
    if len(text) <= _CHEAP_CHARS or (text.isascii() and len(text) <= num_tokens):
        return None
    starts = range(0, len(text), _WINDOW_CHARS)
    count = 0
    for start in reversed(starts) if from_end else starts:
        window = text[start : start + _WINDOW_CHARS]
        if count > num_tokens:  # this one more keeps the cut away from the tokens that matter
            return text[start:] if from_end else text[: start + _WINDOW_CHARS]
        count += max(0, len(codec.encode(window, add_special_tokens=False)) - _TOKENS_PER_SEAM)
    return None
