"""Token masks from a grammar. A mask depends on the output so far and on nothing else."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from samebit.engine_core.protocol import SetVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class GrammarError(Exception):
    """Fails one request."""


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
            cause = matcher.get_error().partition("\n")[0]
            raise GrammarError(f"structured_outputs could not be applied: {cause}")
        return mask[: self._mask_bytes].ljust(self._mask_bytes, b"\0")


class _TextTokenizer:
    """Never turns text into a special token.

    llguidance tokenizes the text that a grammar forces. Left alone, it would force the token
    `<think>`, or even an EOS, where the grammar wants those characters, and then reject it.
    """

    bos_token_id = None

    def __init__(self, tokenizer: "LLTokenizer") -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = tokenizer.eos_token
        ids = range(tokenizer.vocab_size)
        self.tokens = [tokenizer.decode_bytes([token]) for token in ids]
        self.special_token_ids = list(filter(tokenizer.is_special_token, ids))

    def __call__(self, text: bytes) -> list[int]:
        tokenizer, tokens = self._tokenizer, []
        for token in tokenizer.tokenize_bytes(text):
            if tokenizer.is_special_token(token):
                tokens += tokenizer.greedy_tokenize(tokenizer.decode_str([token]))
            else:
                tokens.append(token)
        return tokens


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
