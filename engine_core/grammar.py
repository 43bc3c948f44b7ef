"""llguidance, which says what tokens a grammar allows next."""

from typing import TYPE_CHECKING, Protocol, Self

from samebit.engine_core.protocol import SetVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer


class GrammarError(Exception):
    """A grammar could not be applied. Only its own request fails."""


class Matcher(Protocol):
    """A position in a constraint."""

    def mask(self) -> bytes:
        """Returns a bit for each token that may come next, or raises GrammarError."""

    def consume(self, token: int) -> None: ...

    def copy(self) -> Self:
        """Returns a copy. It shares this one's lexer, so each changes the other's costs."""


def work_budget() -> "LLParserLimits":
    """Returns limits in work and not in time, so load cannot decide whether a request fails."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        initial_lexer_fuel=1_000_000,
        max_grammar_size=500_000,
        max_lexer_states=250_000,
        step_lexer_fuel=200_000,
        step_max_items=50_000,
        max_items_in_row=4_096,
        verbose_errors=False,
    )


class GrammarMatcher:
    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @classmethod
    def compile(cls, tokenizer: "LLTokenizer", source: str) -> Self:
        from llguidance import LLMatcher

        return cls(LLMatcher(tokenizer, source, log_level=0, limits=work_budget()))

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            detail = self._matcher.get_error().partition("\n")[0]
            raise GrammarError(
                "structured_outputs could not be applied: the grammar has a dead end, or needs "
                f"more work for one token than its budget; simplify it (llguidance: {detail})"
            )
        return mask

    def allows(self, token: int) -> bool:
        return bool(self._matcher.validate_tokens([token]))

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy())


def load_tokenizer(vocabulary: SetVocabulary) -> "LLTokenizer":
    """Builds llguidance's tokenizer. The ids that pad a model's vocabulary stay masked."""
    from llguidance import LLTokenizer, TokenizerWrapper

    eos = vocabulary.eos_token_ids
    loaded = LLTokenizer(vocabulary.tokenizer_json, eos_token=eos, slices=[])
    return LLTokenizer(TokenizerWrapper(_TextTokenizer(loaded)), eos_token=eos)


class _TextTokenizer:
    """Never turns text into a special token, or into other text.

    llguidance tokenizes the text that a grammar forces. Left alone, it would force the token
    `<think>`, or even an EOS, where the grammar wants those characters, and then reject it.
    The same goes for what a tokenizer rewrites: Qwen's composes accents, and SentencePiece reads
    U+2581 as a space.
    """

    bos_token_id = None

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = tokenizer.eos_token
        ids = range(tokenizer.vocab_size)
        self.tokens = [tokenizer.decode_bytes([token]) for token in ids]
        self.special_token_ids = list(filter(tokenizer.is_special_token, ids))
        special = set(self.special_token_ids)
        self._token_of_byte = {
            text[0]: token
            for token, text in enumerate(self.tokens)
            if len(text) == 1 and token not in special
        }

    def __call__(self, text: bytes) -> list[int]:
        tokenizer, tokens = self._tokenizer, []
        for token in tokenizer.tokenize_bytes(text):
            if tokenizer.is_special_token(token):
                tokens += tokenizer.greedy_tokenize(tokenizer.decode_str([token]))
            else:
                tokens.append(token)
        if tokenizer.decode_bytes(tokens) == text:
            return tokens
        return [self._token_of_byte[byte] for byte in text if byte in self._token_of_byte]
