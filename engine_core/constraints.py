"""Token masks from a grammar. A mask depends on the output so far and on nothing else."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from samebit.engine_core.protocol import SetVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class GrammarError(Exception):
    """Fails one request."""


DEAD_END = "the grammar has a dead end, where the text can neither go on nor stop"


def explain(matcher: "LLMatcher") -> str:
    """Why a matcher has failed."""
    cause = matcher.get_error().partition("\n")[0]
    return DEAD_END if cause.startswith("NoExtension") else cause


class Constraint:
    def __init__(self, matcher: "LLMatcher", vocab_size: int, eos_token_ids: list[int]) -> None:
        self._matcher = matcher
        self._mask_bytes = -(-vocab_size // 32) * 4
        self.eos_token_ids = frozenset(eos_token_ids)
        self._next_mask = self._mask(matcher)

    def masks(self, drafts: list[int]) -> tuple[list[int], bytes]:
        """The drafts that the grammar allows, and a mask before each and after the last."""
        masks = [self._next_mask]
        matcher = self._matcher.deep_copy() if drafts else self._matcher
        for token in drafts:
            if token in self.eos_token_ids or not masks[-1][token // 8] >> token % 8 & 1:
                break
            matcher.consume_token(token)
            try:
                masks.append(self._mask(matcher))
            except GrammarError:
                break  # only a token that is really chosen may fail the request
        return drafts[: len(masks) - 1], b"".join(masks)

    def advance(self, token_ids: list[int]) -> None:
        self._matcher.consume_tokens(token_ids)
        self._next_mask = self._mask(self._matcher)

    def _mask(self, matcher: "LLMatcher") -> bytes:
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(f"structured_outputs could not be applied: {explain(matcher)}")
        return mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0")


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


class ConstraintCompiler:
    """Builds constraints on other threads, where llguidance works without the GIL."""

    def __init__(self, vocabulary: SetVocabulary, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._eos_token_ids = vocabulary.eos_token_ids
        self._threads = ThreadPoolExecutor(max_workers=2, thread_name_prefix="samebit-grammar")
        self._tokenizer = self._threads.submit(self._load_tokenizer, vocabulary.tokenizer_json)
        self._fresh_matcher = lru_cache(maxsize=32)(self._build_matcher)

    def compile(self, grammar: str, output_token_ids: list[int]) -> Future[Constraint]:
        return self._threads.submit(self._compile, grammar, output_token_ids)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _load_tokenizer(self, tokenizer_json: str) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        # Tokens past the tokenizer's own, which pad many models' vocabularies, stay masked.
        loaded = LLTokenizer(tokenizer_json, eos_token=self._eos_token_ids, slices=[])
        return LLTokenizer(TokenizerWrapper(_TextTokenizer(loaded)), eos_token=self._eos_token_ids)

    def _build_matcher(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer.result(), grammar, log_level=0)

    def _compile(self, grammar: str, output_token_ids: list[int]) -> Constraint:
        matcher = self._fresh_matcher(grammar).deep_copy()
        matcher.consume_tokens(output_token_ids)
        return Constraint(matcher, self._vocab_size, self._eos_token_ids)
