"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's token ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from samebit.workers.loading.gguf.header import Header
from samebit.workers.protocol import CheckpointError

_SPACE = "\u2581"  # how SentencePiece writes one


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A file gives only a name for this."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CJK = "[\u4e00-\u9fa5\u3040-\u30ff]+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """Returns GPT-4's pattern for splitting text."""
    word, marks = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((_CONTRACTION, word, digits, marks, _SPACES))


def _cased_words(digits: str, ending: str = "") -> str:
    """Returns GPT-4o's pattern for splitting text. In llama.cpp only ASCII letters have a case."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return "|".join((words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
SPLITTINGS: Mapping[str, _Splitting] = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo granite-docling": _Splitting((_GPT2,)),
        "smollm starcoder refact command-r": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting((_words(r"\p{N}{1,3}"),), True, True),
        "glm4": _Splitting((_words(r"\p{N}{1,3}"),), True),
        "dbrx smaug-bpe": _Splitting((_words(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen stablelm2": _Splitting((_words(r"\p{N}"),)),
        "qwen35": _Splitting((_words(r"\p{N}", r"\p{L}\p{M}"),)),
        "tekken pixtral": _Splitting((_cased_words(r"\p{N}"),), True, True),
        "gpt-4o": _Splitting((_cased_words(r"\p{N}{1,3}", _CONTRACTION + "?"),)),
        "deepseek-v3": _Splitting((r"\p{N}{1,3}", _CJK, _DEEPSEEK3)),
        "deepseek-coder": _Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}
# A file has room for few of the tokens that end a reply, so llama.cpp knows them by their text.
_END_TOKENS = frozenset(
    [
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<end_of_turn>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
        "<EOT>",
        "<｜end▁of▁sentence｜>",
    ]
)
# llama.cpp also stops at these, and at the tokens that part files in a prompt of code. Here they
# count only as control tokens, since some vocabularies hold `</s>` as a tag of HTML.
_EXTRA_END_TOKENS = frozenset(
    ("</s>", "<|eot|>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "[e~[", "<|flush|>",
     "<|calls|>", "<|ifm|im_end|>")
)  # fmt: skip
_FILE_SEPARATORS = {  # the key that names each, and its texts in a file without that key
    "fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep_token_id": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


class _Vocabulary(Struct):
    """The keys under `tokenizer.ggml`, spelled as files spell them."""

    model: str = "none"
    pre: str | None = None
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    metaspace_prepend_scheme: str | None = None
    suppress_tokens: list[int] = []

    def __post_init__(self) -> None:
        if self.model == "llama":  # SentencePiece's own ids, which early files leave out
            self.bos_token_id = 1 if self.bos_token_id is None else self.bos_token_id
            self.eos_token_id = 2 if self.eos_token_id is None else self.eos_token_id
        self.token_type = self.token_type or [_Kind.NORMAL] * len(self.tokens)
        self.scores = self.scores or [0.0] * len(self.tokens)
        if not len(self.tokens) == len(self.token_type) == len(self.scores):
            raise ValueError("tokens, token_type and scores differ in length")

    def text(self, token_id: int | None) -> str | None:
        if token_id is None or not 0 <= token_id < len(self.tokens):
            return None
        return self.tokens[token_id]


class _Sampling(Struct):
    temp: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    penalty_repeat: float | None = None
    mirostat: int | None = None
    xtc_probability: float | None = None


class _Templates(Struct):
    chat_template: str | None = None


def generation_config(header: Header) -> dict[str, Any]:
    """Returns what the model's generation_config.json would hold."""
    vocabulary = header.section("tokenizer.ggml.", _Vocabulary)
    sampling = header.section("general.sampling.", _Sampling)
    ends = {vocabulary.eos_token_id, vocabulary.eot_token_id, vocabulary.eom_token_id}
    known = {token: i for i, token in enumerate(vocabulary.tokens) if token in _END_TOKENS}
    ends |= set(known.values())
    if {"<|return|>", "<|call|>", "<|end|>"} <= known.keys():
        ends.remove(known["<|end|>"])  # in gpt-oss it ends one message of a reply
    return {
        "eos_token_id": sorted(i for i in ends if i is not None),
        "extra_eos_token_ids": sorted(_extra_end_ids(vocabulary) - ends),
        "temperature": sampling.temp,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.penalty_repeat,
        "mirostat": sampling.mirostat,
        "xtc_probability": sampling.xtc_probability,
        "suppress_tokens": vocabulary.suppress_tokens,
    }


def _extra_end_ids(vocabulary: _Vocabulary) -> set[int]:
    texts, named = set(_EXTRA_END_TOKENS), set()
    for key, spellings in _FILE_SEPARATORS.items():
        if vocabulary.text(token_id := getattr(vocabulary, key)) is None:
            texts.update(spellings)
        else:
            named.add(token_id)
    kinds = enumerate(vocabulary.token_type)
    return named | {i for i, k in kinds if k == _Kind.CONTROL and vocabulary.tokens[i] in texts}


@dataclass
class GgufTokenizer:
    """Has what the engine reads of a tokenizer of transformers, which takes long to import."""

    backend_tokenizer: Tokenizer
    chat_template: str | dict[str, str] | None
    bos_token: str | None
    eos_token: str | None
    unk_token: str | None
    pad_token: str | None
    # llama.cpp adds it to a chat as to any text, so some exporters take it out of the template.
    opens_chats_with_bos: bool
    model_input_names = ("input_ids", "attention_mask")
    truncation_side = "right"

    @property
    def special_tokens_map(self) -> dict[str, str]:
        names = ("bos_token", "eos_token", "unk_token", "pad_token")
        return {name: text for name in names if (text := getattr(self, name)) is not None}

    @property
    def bos_token_id(self) -> int | None:
        return self._find_id(self.bos_token)

    @property
    def eos_token_id(self) -> int | None:
        return self._find_id(self.eos_token)

    def for_transformers(self) -> Any:
        """Returns a copy, as a tokenizer of transformers."""
        from transformers import TokenizersBackend

        tokenizer = TokenizersBackend(
            tokenizer_object=self.backend_tokenizer, chat_template=self.chat_template
        )
        # As arguments, these would also become added tokens, and change the ids.
        for name, text in self.special_tokens_map.items():
            setattr(tokenizer, name, text)
        tokenizer.opens_chats_with_bos = self.opens_chats_with_bos
        return tokenizer

    def _find_id(self, token: str | None) -> int | None:
        """A token that the vocabulary lacks counts as the unknown one, as in transformers."""
        found: int | None = None if token is None else self.backend_tokenizer.token_to_id(token)
        is_lacking = found is None and token not in (None, self.unk_token)
        return self._find_id(self.unk_token) if is_lacking else found


def load_tokenizer(header: Header) -> GgufTokenizer:
    vocabulary = header.section("tokenizer.ggml.", _Vocabulary)
    backend, templates = Tokenizer(BPE()), _chat_templates(header)
    model_name = str(header.metadata.get("general.name", "")).lower()
    try:
        adds_bos = _fill(backend, vocabulary, model_name)
    except Exception as error:  # the library has no narrower type
        raise CheckpointError(
            f"the tokenizer in {header.path} cannot be loaded: {error}; "
            "name the original model with tokenizer="
        ) from error
    return GgufTokenizer(
        backend_tokenizer=backend,
        chat_template=templates,
        bos_token=vocabulary.text(vocabulary.bos_token_id),
        eos_token=vocabulary.text(vocabulary.eos_token_id),
        unk_token=vocabulary.text(vocabulary.unknown_token_id),
        pad_token=vocabulary.text(vocabulary.padding_token_id),
        opens_chats_with_bos=adds_bos,
    )


def _chat_templates(header: Header) -> str | dict[str, str] | None:
    # Named ones are under tokenizer.chat_template.NAME.
    templates = header.section("tokenizer.chat_template.", dict[str, str])
    default = header.section("tokenizer.", _Templates).chat_template
    return templates | ({"default": default} if default else {}) if templates else default


def _fill(tokenizer: Tokenizer, vocabulary: _Vocabulary, model_name: str) -> bool:
    """Returns whether a text starts with the BOS token."""
    if vocabulary.metaspace_prepend_scheme == "first" and vocabulary.model != "llama":
        raise ValueError("its metaspace.prepend_scheme 'first' is followed only for the kind llama")
    match vocabulary.model:
        case "gpt2":
            if vocabulary.pre is None or vocabulary.pre not in SPLITTINGS:
                known = ", ".join(sorted(SPLITTINGS))
                raise ValueError(f"its pre-tokenizer {vocabulary.pre!r} is not one of {known}")
            splitting = SPLITTINGS[vocabulary.pre]
            _use_byte_level(tokenizer, vocabulary, splitting)
            adds_bos = vocabulary.add_bos_token
            adds_bos = splitting.adds_bos if adds_bos is None else adds_bos
        case "llama":
            merges = _merges_by_score(vocabulary)
            _use_sentencepiece(tokenizer, vocabulary, merges, vocabulary.add_space_prefix)
            adds_bos = vocabulary.add_bos_token is not False
        case "gemma4":
            _use_sentencepiece(tokenizer, vocabulary, _listed_merges(vocabulary), adds_space=False)
            adds_bos = True
        case "none" | "no_vocab":
            raise ValueError("there is none")
        case other:
            raise ValueError(f"its kind {other!r} is not one of gpt2, llama, gemma4")
    tokenizer.add_tokens(_added_tokens(vocabulary, "phi-3" in model_name or "phi3" in model_name))
    tokenizer.post_processor = _bos_and_eos(vocabulary, adds_bos)
    return adds_bos


def _ids(vocabulary: _Vocabulary) -> dict[str, int]:
    """Returns each token's id, leaving out the filler that pads the vocabulary's end."""
    size = len(vocabulary.tokens)
    while size and vocabulary.token_type[size - 1] == _Kind.UNUSED:
        size -= 1
    ids = {token or f"[EMPTY_{i}]": i for i, token in enumerate(vocabulary.tokens[:size])}
    if len(ids) < size:
        raise ValueError("two of its tokens have the same text")
    return ids


def _listed_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.merges]


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """Orders merges as SentencePiece joins: the best token first, and the leftmost of equals."""
    scores = dict(zip(vocabulary.tokens, vocabulary.scores, strict=True))
    # A run of spaces, whose tokens tie, grows from its left if longer left sides go first.
    ranked = sorted(
        (-score, -cut, -len(token), token)
        for token, score in scores.items()
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    )
    return [(token[:-cut], token[-cut:]) for _, cut, _, token in ranked]


def _use_byte_level(tokenizer: Tokenizer, vocabulary: _Vocabulary, splitting: _Splitting) -> None:
    merges = _listed_merges(vocabulary)
    tokenizer.model = BPE(_ids(vocabulary), merges, ignore_merges=splitting.whole_words)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _use_sentencepiece(
    tokenizer: Tokenizer, vocabulary: _Vocabulary, merges: list[tuple[str, str]], adds_space: bool
) -> None:
    tokenizer.model = BPE(_ids(vocabulary), merges, byte_fallback=True)
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        if vocabulary.metaspace_prepend_scheme == "first":  # to a text that lacks one
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
        else:  # to the text, and again after each special token
            before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(before), decoders.Sequence(after)


def _added_tokens(vocabulary: _Vocabulary, is_phi3: bool) -> list[AddedToken]:
    """Returns the tokens that are matched before splitting. Phi-3's take the spaces after them."""
    return [
        AddedToken(
            token,
            special=kind != _Kind.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=True)
        if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED) or token in _END_TOKENS
    ]


def _bos_and_eos(vocabulary: _Vocabulary, adds_bos: bool) -> TemplateProcessing:
    wanted = {"bos": vocabulary.bos_token_id} if adds_bos else {}
    wanted |= {"eos": vocabulary.eos_token_id} if vocabulary.add_eos_token else {}
    tokens = []
    for role, token_id in wanted.items():
        if (text := vocabulary.text(token_id)) is None:
            raise ValueError(f"it adds a {role} token, but its {role}_token_id is {token_id}")
        tokens.append({"id": role, "ids": [token_id], "tokens": [text]})
    first, second = (
        [piece for piece in ("bos", sequence, "eos") if piece == sequence or piece in wanted]
        for sequence in ("$A", "$B")
    )
    return TemplateProcessing(single=first, pair=first + second, special_tokens=tokens)
