"""What a reply says of the model's work. Releases may differ in its other fields, such as ids."""

from collections.abc import Iterator
from typing import Any

# These count wherever they hold a single value. Where they hold more, their own fields decide.
_VALUES = frozenset(
    """arguments content count data finish_reason incomplete_details index instructions label name
    namespace num_classes prompt reason reasoning reasoning_content refusal relevance_score role
    score seed signature status stop_reason stop_sequence text thinking type""".split()  # noqa: SIM905
)
# These count with all that they hold.
_TREES = frozenset(
    """embedding error hidden_states input logits logprobs probs prompt_hidden_states prompt_logits
    prompt_logprobs prompt_token_ids sampling_params shape spans token_ids token_strs
    tokens""".split()  # noqa: SIM905
)
_Path = tuple[str | int, ...]  # not a string, which a key with a dot in it could imitate


def first_difference(stored: dict[str, Any], made: dict[str, Any]) -> str | None:
    """Returns the path of the first claim that one reply makes and the other does not."""
    first, second = dict(_claims(stored)), dict(_claims(made))
    for path in second | first:
        if first.get(path) != second.get(path):
            return "body" + "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path)
    return None


def _claims(value: Any, path: _Path = (), key: str = "") -> Iterator[tuple[_Path, Any]]:
    if value in (None, "", []):  # says no more than a field that is left out
        return
    if key in _TREES:
        yield path, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _claims(item, (*path, name), name)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _claims(item, (*path, index), key)
    elif key in _VALUES or path == ("input_tokens",):  # elsewhere a count of tokens is usage
        yield path, value
