"""Turns a request's `structured_outputs` into a checked llguidance grammar."""

import functools
import itertools
import json
import math
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebit.engine_core.grammar import work_budget
from samebit.engine_core.protocol import Grammar, SetVocabulary
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.params import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from tokenizers import Tokenizer

MAX_GRAMMAR_CHARS = 500_000
MAX_COMPILE_SECONDS = 20  # of CPU time, which the machine's load does not stretch
# Any of them may come next, and each takes four of the parser items that the work budget counts.
MAX_OPTIONAL_PROPERTIES = 1_000
_CACHED_GRAMMARS = 64
_KINDS = ("json", "regex", "choice", "grammar")

# Keywords of JSON Schema.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

# Between two JSON tokens: a space, or one line break and its indent. Left unbounded, whitespace is
# all that a small model writes once the grammar has refused the word it wanted.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,24}"
# A pattern that could match anything else would let through text that is not JSON.
_SPACE = r"(?:[ \t\n\r]|\\[ tnr]|\\x(?:20|0[9aAdD]))"
_ONLY_SPACES = re.compile(rf"(?:{_SPACE}|\[{_SPACE}+\]|\(\?:|[()|?*+]|\{{[0-9,]+\}})*")

# The engine would ignore `temperature`, and cannot take tokens back under the other two.
_UNSUPPORTED_RULE_OPTION = re.compile(
    r"^[ \t]*[?!]?[\w-]+(?:\.\d+)?[ \t]*\[(?:[^\n]*,)?[ \t]*(temperature|max_tokens|stop)[ \t]*=",
    re.MULTILINE,
)

# llguidance follows references by recursion, and some 2,000 levels overflow the stack and kill the
# process. A long list can take it minutes, and a thread cannot be stopped. So a grammar with
# enough parts for either is first tried in a child, on half a stack and with a CPU limit.
_SAFE_PARTS = 256
_ITEMS_PER_PART = 4
_TRIAL = """
import resource, signal, sys, threading
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.insert(0, sys.argv[1])
from llguidance import LLMatcher, LLTokenizer
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))
def start(grammar):
    LLMatcher.validate_grammar(grammar)
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
threading.stack_size(4 << 20)
threading.Thread(target=start, args=[sys.stdin.buffer.read().decode()]).start()
"""


class Grammars:
    """Compiles for one model. Safe on any thread, and llguidance releases the GIL as it works."""

    def __init__(
        self, tokenizer: "Tokenizer", vocab_size: int, eos_token_ids: Iterable[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        steps = b"" if tokenizer.decoder is None else tokenizer.decoder.__getstate__()
        self.obstacle = ""  # why no token of this model can be masked, if that is so
        if not self._eos_token_ids:
            self.obstacle = "the model has no end-of-sequence token"
        elif b'"ByteLevel"' not in steps and b'"ByteFallback"' not in steps:
            self.obstacle = "the tokenizer is neither byte-level nor has byte fallback"
        self._compile_cached = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def vocabulary(self) -> SetVocabulary:
        return SetVocabulary(self._tokenizer.to_str(), self._eos_token_ids)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        """Refuses whatever the engine could not enforce."""
        kind = _kind_of(params)
        try:
            if self.obstacle:
                raise ValueError(self.obstacle)
            source = _source_text(kind, getattr(params, kind))
            if len(source) > MAX_GRAMMAR_CHARS:
                raise ValueError(
                    f"it has {len(source):,} characters, and the limit is {MAX_GRAMMAR_CHARS:,}"
                )
            source = self._compile_cached(kind, source, _whitespace(params))
            markers = params.reasoning_start, params.reasoning_end
            return Grammar(source, *markers, params.spelled_end)
        except (TypeError, ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            message = f"structured_outputs.{kind} cannot be used: {cause}"
            raise RequestError(message, "structured_outputs") from None

    def _compile(self, kind: str, source: str, whitespace: str) -> str:
        from llguidance import LLMatcher

        grammar = _translate(kind, source, whitespace)
        if _count_parts(kind, source) > _SAFE_PARTS:
            _try_in_child(grammar, _why_too_deep(kind, source))
        tokens, budget = self._named_tokens, work_budget()
        # A warning means that some constraint would be ignored, so it counts as an error.
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar, tokens, limits=budget)
        if problems:
            raise ValueError(f"llguidance says: {problems[0].rstrip()[:500]}")
        matcher = LLMatcher(tokens, grammar, log_level=0, limits=budget)
        firsts = range(tokens.eos_token)
        can_begin = matcher.is_accepting() or any(matcher.validate_tokens([t]) for t in firsts)
        # A grammar that names tokens by number can fail here only for want of the vocabulary.
        if not (can_begin or matcher.is_error() or "<[" in source):
            raise ValueError("no text matches it")
        return grammar

    @functools.cached_property
    def _named_tokens(self) -> "LLTokenizer":
        """Bytes and the tokens that a grammar can name. Loading them all would hold the GIL."""
        from llguidance import LLTokenizer
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(list(self._tokenizer.get_added_tokens_decoder().values()))
        tokenizer.add_special_tokens(["<end of any grammar>"])
        count = tokenizer.get_vocab_size()
        size = max(self._vocab_size, count)
        return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=count - 1, slices=[])


def _kind_of(params: StructuredOutputsParams) -> str:
    return next((kind for kind in _KINDS if getattr(params, kind) is not None), "json_object")


def _whitespace(params: StructuredOutputsParams) -> str:
    """Returns the pattern of white space between JSON tokens, or "" if none is allowed."""
    pattern = params.whitespace_pattern
    if pattern is None:
        return "" if params.disable_any_whitespace else _WHITESPACE
    if params.disable_any_whitespace:
        raise ValueError("give disable_any_whitespace or whitespace_pattern, not both")
    if not (isinstance(pattern, str) and len(pattern) < 256 and _ONLY_SPACES.fullmatch(pattern)):
        raise ValueError(r"whitespace_pattern must be short and match only spaces, \t, \n and \r")
    return pattern


def _source_text(kind: str, value: Any) -> str:
    if kind == "json_object":
        return '{"type": "object"}'
    if kind == "choice":
        if not (isinstance(value, list | tuple) and value):
            raise ValueError("it must be a list of at least one string")
        if not all(isinstance(choice, str) for choice in value):
            raise ValueError("each choice must be a string")
        return json.dumps(value, ensure_ascii=False)
    if kind == "json" and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    if not isinstance(value, str):
        raise ValueError(f"it must be a string, not {type(value).__name__}")
    return value


def _translate(kind: str, source: str, whitespace: str) -> str:
    from llguidance import LLMatcher

    if kind.startswith("json"):
        return json.dumps({"grammars": [{"json_schema": _prepare_schema(source, whitespace)}]})
    return LLMatcher.grammar_from_lark(_lark_of(kind, source))


def as_lark_rule(params: StructuredOutputsParams) -> str:
    """Returns the constraint as the body of a rule, for a larger Lark grammar."""
    kind = _kind_of(params)
    source = _source_text(kind, getattr(params, kind))
    if kind.startswith("json"):
        return f"%json {json.dumps(_prepare_schema(source, _whitespace(params)))}"
    return f"%lark {{\n{_lark_of(kind, source)}\n}}"


def _lark_of(kind: str, source: str) -> str:
    from llguidance import regex_to_lark

    if kind == "regex":
        # Whoever writes \d means 0 to 9, and a sampled model would find every script's digits.
        return f"start: /{regex_to_lark(source, 'd')}/"
    if kind == "choice":
        literals = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(source))
        # Lark's strings are JSON's, but for the one control character that JSON leaves bare.
        options = " | ".join(literals).replace("\x7f", r"\u007f")
        return f"start: CHOICE\nCHOICE: {options}"
    return _to_lark(source)


def checked_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy to write after `%json` in a Lark grammar. It is checked as `json=` is."""
    return _prepare_schema(_source_text("json", schema), _WHITESPACE)


def _prepare_schema(source: str, whitespace: str) -> dict[str, Any]:
    schema = json.loads(source)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported, as it can turn constraints off")
    for part in _subschemas(schema):
        _close_narrow_range(part)
        _check_min_properties(part)
        _check_optional_properties(part)
    spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    return schema | {"x-guidance": spacing}


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _BY_NAME and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key not in _DATA:
                yield from _subschemas(value)


def _close_narrow_range(schema: dict[str, Any]) -> None:
    """Adds inclusive bounds to a range narrower than 1, as llguidance allows 0 in (0, 0.5]."""
    given = {key: schema[key] for key in _BOUNDS if type(schema.get(key)) in (int, float)}
    low = max((given[key] for key in _BOUNDS[:2] if key in given), default=None)
    high = min((given[key] for key in _BOUNDS[2:] if key in given), default=None)
    if low is None or high is None or not -(2**52) < low < high < min(low + 1, 2**52):
        return
    step = min(1e-9, (high - low) / 4)
    if given.get("exclusiveMinimum") == low == int(low):
        schema["minimum"] = max(low + step, math.nextafter(low, high))
    if given.get("exclusiveMaximum") == high == int(high):
        schema["maximum"] = min(high - step, math.nextafter(high, low))


def _check_min_properties(schema: dict[str, Any]) -> None:
    least, required = schema.get("minProperties"), schema.get("required")
    is_open = schema.get("additionalProperties") is not False or schema.get("patternProperties")
    if is_open and isinstance(least, int | float) and least > len(required or ()) + 1:
        raise ValueError("minProperties could be met by writing one key twice; use required")


def _check_optional_properties(schema: dict[str, Any]) -> None:
    names, required = schema.get("properties"), schema.get("required")
    if not isinstance(names, dict) or len(names) <= MAX_OPTIONAL_PROPERTIES:
        return
    required = set(required) if isinstance(required, list) else set()
    allowed = (name for name, value in names.items() if value is not False)
    for is_required, run in itertools.groupby(allowed, required.__contains__):
        if not is_required and (count := len(list(run))) > MAX_OPTIONAL_PROPERTIES:
            raise ValueError(
                f"an object has {count:,} optional properties in a row, and the limit is "
                f"{MAX_OPTIONAL_PROPERTIES:,}; make some required, or group them in nested objects"
            )


def _to_lark(source: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        lark = any_to_lark(source)
    except Exception as error:  # the converter raises the bare class
        raise ValueError(
            f"it is neither Lark, with a `start:` rule, nor GBNF: {str(error)[:300]}"
        ) from None
    if option := _UNSUPPORTED_RULE_OPTION.search(lark):
        raise ValueError(f"the rule option {option[1]}= is not supported")
    return lark


def _count_parts(kind: str, source: str) -> int:
    """Returns at least the number of levels that compiling can descend; more for long lists."""
    openers = {"json": "{", "grammar": "{([:"}.get(kind, "")
    items = {"json": ",?*", "grammar": ",?*", "regex": "?*{"}.get(kind, "")
    return sum(map(source.count, openers)) + sum(map(source.count, items)) // _ITEMS_PER_PART


def _why_too_deep(kind: str, source: str) -> str:
    """Explains a stack overflow. llguidance recurses for each property and each reference."""
    parts = _subschemas(json.loads(source)) if kind == "json" else ()
    names = (part.get(key) for part in parts for key in ("properties", "required"))
    widest = max((len(n) for n in names if isinstance(n, dict | list)), default=0)
    if widest > MAX_OPTIONAL_PROPERTIES:
        return f"an object has {widest:,} properties, too many to compile; group them in objects"
    return "its definitions refer to each other too deeply; flatten them"


def _try_in_child(grammar: str, why_too_deep: str) -> None:
    import llguidance

    packages = str(Path(llguidance.__file__).parents[1])
    trial = subprocess.run(
        [sys.executable, "-P", "-c", _TRIAL, packages, str(MAX_COMPILE_SECONDS)],
        input=grammar.encode(),
        capture_output=True,
        start_new_session=True,  # or a Ctrl-C at the terminal would look like a crash
    )
    if trial.returncode == -signal.SIGPROF:
        raise ValueError(f"it takes over {MAX_COMPILE_SECONDS} s of CPU time to compile")
    if trial.returncode < 0:
        raise ValueError(why_too_deep)
    if trial.returncode:
        raise RuntimeError(f"could not check a grammar: {trial.stderr.decode(errors='replace')}")
