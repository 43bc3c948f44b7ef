"""Checks that this model produced a claimed result.

A claim is run again as an ordinary request, with its own tokens as the drafts. So it moves at the
speed of a prefill, meets the very sampler, stops and detokenizer that made it, and ends at the
first token that the model would not have chosen. `plan` makes that request; `judge_each` compares.

Tokens and numbers are the same in every release. Texts need not be, so a result of another release
whose tokens are true and whose texts are not today's is counted apart.
"""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any, get_args

import numpy as np

from samebit import __version__
from samebit.frontend.api import validation
from samebit.frontend.api.outputs import CompletionOutput, Logprob, RequestOutput
from samebit.frontend.api.params import RequestOutputKind, SamplingParams
from samebit.frontend.api.prompts import ImageTile
from samebit.frontend.exactness import spans
from samebit.frontend.model.literal_text import Span
from samebit.frontend.model.tokenizer import Codec
from samebit.workers.protocol import GpuFamily

# Results are plain mutable objects, so a claim can hold anything anywhere.
_MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_UNFINISHED = (None, "abort")
_MISSPELT = "the prompt's text does not match its token ids"
_OTHER_IDS = "the prompt's ids spell its text, but the tokenizer now gives that text other ids"
BUILT_OTHERWISE = "the tokens are true, but this release builds the prompt or reply otherwise"


@dataclass
class Verification:
    """The verdict on one result. It is true exactly when `ok` is."""

    ok: bool
    first_mismatch: int | None = None  # an index into the output's tokens, if the fault has one
    reason: str | None = None
    choice: int | None = None  # the index of the choice at fault
    other_fingerprint: bool = False  # another model made it: not confirmed, and not refuted
    other_release: bool = False  # the tokens are true, but the rest follows another release's rules
    partly_true: bool = False  # its spans of these weights are true, and the others need their own

    def __bool__(self) -> bool:
        return self.ok


@dataclass
class Claim:
    output: Any  # a RequestOutput, if it is well formed
    fingerprint: str  # the engine's, when it was asked
    arithmetic: str  # the engine's
    emulate: str | None  # the engine's
    part: spans.Part | None = None  # which `output` is, of a result that has several weights
    flaw: Exception | None = None  # why its spans are malformed
    prompt_note: str | None = None  # set by `plan` if the text does not give the ids


@dataclass
class Replay:
    prompt_token_ids: list[int]
    sampling_params: SamplingParams
    expected_token_ids: list[list[int]]  # by choice
    starts: list[int]  # by choice: how many of those are given, and not computed


def claims_of(output: Any, fingerprint: str, arithmetic: str, emulate: str | None) -> list[Claim]:
    """Returns one claim, or one for each part of a result whose weights changed meanwhile."""
    engine = fingerprint, arithmetic, emulate
    try:
        if isinstance(output, RequestOutput) and spans.is_mixed(output):
            return [Claim(p.output, *engine, p) for p in spans.part(output)]
    except _MALFORMED as error:
        return [Claim(output, *engine, flaw=error)]
    return [Claim(output, *engine)]


def plan(
    claim: Claim,
    vocab_size: int,
    encode: Callable[[str, bool, list[Span]], list[int]],
    codec: Codec | None,
) -> Replay | Verification:
    """Returns the request that tests a claim, or the verdict if none is needed.

    `encode(text, add_special_tokens, literal_spans)` gives a prompt's ids, as for a request.
    """
    output = claim.output
    if not isinstance(output, RequestOutput):
        return _malformed(f"it is a {type(output).__name__}, not a RequestOutput")
    if claim.flaw:
        return _malformed(claim.flaw)
    # Another release may have named the same model otherwise, so its ids are replayed all the same.
    if output.fingerprint != claim.fingerprint and (output.release == __version__ or claim.part):
        return _of_another_model(claim, claim.fingerprint)
    try:
        prompt = validation.token_ids("prompt_token_ids", output.prompt_token_ids)
        if not all(isinstance(tile, ImageTile) for tile in output.prompt_tiles):
            return _malformed("its prompt_tiles are not tiles")
        # A chat template writes its own special tokens, and a plain prompt is given them.
        if output.prompt is not None and all(
            encode(validation.text("prompt", output.prompt), special, _literal_spans(output))
            != prompt
            for special in (True, False)
        ):
            is_spelt = codec is not None and _spells(codec, prompt, output.prompt)
            claim.prompt_note = _OTHER_IDS if is_spelt else _MISSPELT
        params = _replay_params(output)
        if [choice.index for choice in _choices(output)] != list(range(params.n)):
            return _malformed(f"its choices are not the {params.n} that it asked for")
        claimed = (validation.token_ids("token_ids", c.token_ids) for c in _choices(output))
        expected = [list(takewhile(range(vocab_size).__contains__, ids)) for ids in claimed]
        return Replay(prompt, params, expected, claim.part.starts if claim.part else [])
    except _MALFORMED as error:
        return _malformed(error)


def _literal_spans(output: RequestOutput) -> list[Span]:
    literals = [(start, end) for start, end in output.prompt_literal_spans]
    edges = [0, *(edge for span in literals for edge in span), len(output.prompt or "")]
    if edges != sorted(edges):
        raise ValueError("its prompt_literal_spans are not slices of its prompt, in order")
    return literals


def _spells(codec: Codec, ids: list[int], text: str) -> bool:
    """Returns whether the ids decode to the text. They may start with a BOS that it lacks."""
    if not ids or min(ids) < 0 or max(ids) >= codec.backend.get_vocab_size():
        return False
    return text in (codec.decode(ids), codec.decode(ids[ids[0] == codec.bos_token_id :]))


def judge_each(claims: list[list[Claim]], results: list[Any]) -> list[Verification]:
    """Returns each output's verdict, from its claims' replays, failures or `plan`'s verdicts."""
    rest = iter(results)
    return [_sum_up(list(map(_judge, own, islice(rest, len(own))))) for own in claims]


def _sum_up(verdicts: list[Verification]) -> Verification:
    """Returns a result's verdict, given those of its parts."""
    own = [verdict for verdict in verdicts if not verdict.other_fingerprint]
    if faults := [verdict for verdict in own if not verdict.ok]:
        return min(faults, key=lambda verdict: verdict.other_release)
    if not own or len(verdicts) == 1:
        return verdicts[0]
    reason = "its spans of these weights are true; verify each of the others under its own"
    return Verification(False, reason=reason, other_fingerprint=True, partly_true=True)


def unrunnable(error: Exception) -> Verification:
    return Verification(False, reason=f"this engine cannot run the request: {error}")


def _judge(claim: Claim, result: RequestOutput | Exception | Verification) -> Verification:
    output = claim.output
    if not isinstance(result, RequestOutput):
        verdict = result if isinstance(result, Verification) else unrunnable(result)
    elif claim.fingerprint != result.fingerprint:  # the weights were updated since `plan`
        return _of_another_model(claim, result.fingerprint)
    elif any(choice.finish_reason == "abort" for choice in result.outputs):
        return Verification(False, reason="the check itself was aborted; verify it again")
    else:
        verdict = _compare(claim, result)
    if not isinstance(output, RequestOutput) or output.fingerprint == claim.fingerprint:
        return verdict
    if not (verdict.ok or verdict.other_release):
        return _of_another_model(claim, claim.fingerprint)
    reason = (
        f"the tokens are true, but it has the fingerprint {output.fingerprint!r:.80}, and this "
        f"release gives the model {claim.fingerprint!r}"
    )
    return Verification(False, reason=reason, other_release=True)


def _compare(claim: Claim, replayed: RequestOutput) -> Verification:
    output = claim.output
    try:
        if claim.part:
            claim.part.align(replayed)
        if (fault := _check_tokens(output, replayed)) is not None:
            return fault
        if not output.has_one_fingerprint:
            return _malformed("none of its choices begins under its fingerprint")
        if (fault := _check_texts(claim, replayed)) is not None:
            if output.release == __version__:
                return fault
            return replace(fault, reason=f"{BUILT_OTHERWISE}: {fault.reason}", other_release=True)
    except _MALFORMED as error:
        return _malformed(error)
    notes = [claim.prompt_note] if claim.prompt_note else []
    if any(choice.finish_reason in _UNFINISHED for choice in output.outputs):
        notes.append("it is right as far as it goes, but did not finish")
    return Verification(True, reason="; ".join(notes) or None)


def _check_tokens(claim: RequestOutput, replayed: RequestOutput) -> Verification | None:
    """Returns the first fault in the tokens, their logprobs and their arrays."""
    for claimed, true in zip(_choices(claim), _choices(replayed), strict=True):
        # On a tie `min` keeps the first, so a wrong token is named before its logprob.
        if faults := list(_token_faults(claimed, true)):
            position, reason = min(faults, key=lambda fault: fault[0])
            return Verification(False, position, reason, claimed.index)
    for name in ("prompt_logprobs", "prompt_logits", "prompt_hidden_states"):
        rows, true_rows = getattr(claim, name), getattr(replayed, name)
        true_rows = () if true_rows is None else true_rows
        if rows is not None and (at := _first_wrong_row(name, rows, true_rows)) is not None:
            return Verification(False, None, f"the {name} of prompt token {at} are not the model's")
    return None


def _check_texts(claim: Claim, replayed: RequestOutput) -> Verification | None:
    """Returns the first fault in what a release makes of the tokens, which are known to be true."""
    output = claim.output
    if claim.prompt_note == _MISSPELT:
        return Verification(False, reason=_MISSPELT)
    if (at := _first_misnamed(output.prompt_logprobs, replayed.prompt_logprobs)) is not None:
        return Verification(False, None, f"the prompt_logprobs of token {at} misspell a token")
    for claimed, true in zip(_choices(output), _choices(replayed), strict=True):
        if (at := _first_misnamed(claimed.logprobs, true.logprobs)) is not None:
            reason = f"the logprobs of token {at} misspell a token"
            return Verification(False, at, reason, claimed.index)
        if fault := _ending_fault(claimed, true, replayed.sampling_params.stop or ()):
            return Verification(False, None, fault, claimed.index)
    if output.finished and any(choice.finish_reason is None for choice in output.outputs):
        return Verification(False, None, "it is marked finished, but has no finish_reason")
    return None


def _malformed(cause: object) -> Verification:
    return Verification(False, reason=f"the result is malformed: {cause}")


def _of_another_model(claim: Claim, fingerprint: str) -> Verification:
    advice = advice_on(claim.output.arithmetic, claim.arithmetic, claim.emulate) or (
        "verify it with the weights, adapter, tokenizer, dtype, quantization, kv_cache_dtype "
        "and device that made it"
    )
    reason = (
        f"it has another fingerprint, {claim.output.fingerprint!r:.80}, and this engine has "
        f"{fingerprint!r}; {advice}"
    )
    return Verification(False, reason=reason, other_fingerprint=True)


def advice_on(claimed: str | None, own: str, emulate: str | None) -> str | None:
    """Says how to get an engine with a result's arithmetic, if this one has another."""
    if claimed in (None, own):
        return None
    made = f"it was made with the arithmetic {claimed!r:.80}, and not {own!r}, so"
    if claimed == "cpu":
        return f"{made} pass device='cpu' and no emulate"
    if claimed in get_args(GpuFamily):
        # A model that takes no step on tensor cores has the CPU's arithmetic on every device.
        flags = "the dtype, quantization, kv_cache_dtype and enable_lora that made it"
        return f"{made} pass {flags}" + f", and emulate={claimed!r}" * (emulate != claimed)
    return f"{made} only the same kind of GPU and version of Triton can verify it"


def _choices(output: RequestOutput) -> list[CompletionOutput]:
    return sorted(output.outputs, key=lambda choice: choice.index)


def _replay_params(claim: RequestOutput) -> SamplingParams:
    """Returns the claim's parameters, less the costly outputs that it no longer holds."""
    params = claim.sampling_params.clone()
    seed = validation.integer("seed", claim.seed, -(2**63), 2**64 - 1)
    if params.seed is not None and (params.seed - seed) % 2**64:
        raise ValueError(f"its seed is {seed}, but that of its sampling_params is {params.seed}")
    has_logits = any(choice.logits is not None for choice in claim.outputs)
    states = [claim.prompt_hidden_states, *(choice.hidden_states for choice in claim.outputs)]
    return replace(
        params,
        seed=seed,
        # A result names all such ids that applied to it, so the model's own must not be added.
        suppress_tokens=params.suppress_tokens or [],
        extra_eos_token_ids=params.extra_eos_token_ids or [],
        output_kind=RequestOutputKind.FINAL_ONLY,
        prompt_logprobs=None if claim.prompt_logprobs is None else params.prompt_logprobs,
        return_logits=params.return_logits and has_logits,
        return_prompt_logits=params.return_prompt_logits and claim.prompt_logits is not None,
        return_hidden_states=params.return_hidden_states and any(s is not None for s in states),
    )


def _token_faults(claimed: CompletionOutput, true: CompletionOutput) -> Iterator[tuple[int, str]]:
    """Yields the first fault of each kind that has a position."""
    said, chosen = list(claimed.token_ids), true.token_ids
    shared = min(len(said), len(chosen))
    model_ended = true.finish_reason != "diverged"
    if (at := _first_unequal(said[:shared], chosen[:shared])) is not None:
        yield at, f"token {at} is {said[at]}, but the model chose {chosen[at]}"
    elif len(said) > shared and model_ended:
        yield shared, f"it has {len(said)} tokens, but the model ended after {shared}"
    elif len(said) > shared:
        yield shared, f"token {shared} is outside the vocabulary"
    elif claimed.finish_reason not in _UNFINISHED and (len(chosen) > shared or not model_ended):
        yield shared, f"it ends after {shared} tokens, but the model went on"
    for name in ("logprobs", "logits", "hidden_states"):
        rows, true_rows = getattr(claimed, name), getattr(true, name)
        # A replay always samples one token, which a result aborted before its first does not have.
        true_rows = () if true_rows is None else true_rows[: len(said)]
        if rows is not None and (at := _first_wrong_row(name, rows, true_rows)) is not None:
            yield at, f"the {name} of token {at} are not the model's"


def _ending_fault(claimed: CompletionOutput, true: CompletionOutput, stops: Sequence[str]) -> str:
    """Returns what is wrong with the text or the ending of true tokens, or "" if nothing is."""
    if claimed.finish_reason in _UNFINISHED:
        if len(claimed.token_ids) == 0:
            true = CompletionOutput(true.index, "", [], 0.0, finish_reason="diverged")
        if true.finish_reason == "diverged":
            true = replace(true, finish_reason=claimed.finish_reason)
            if _lacks_only_held_text(claimed.text, true.text, stops):
                true.text = claimed.text
    if (at := _first_unequal(claimed.text, true.text)) is not None:
        return (
            f"the text differs from character {at}: it has {claimed.text[at : at + 20]!r}, "
            f"and its tokens give {true.text[at : at + 20]!r}"
        )
    names = ["text", "finish_reason", "stop_reason"]
    names += [] if claimed.cumulative_logprob is None else ["cumulative_logprob"]
    for name in names:
        if (said := getattr(claimed, name)) != (right := getattr(true, name)):
            return f"its {name} is {reprlib.repr(said)}, but the model's is {reprlib.repr(right)}"
    return ""


def _lacks_only_held_text(shown: str, whole: str, stops: Sequence[str]) -> bool:
    """A stream holds back an incomplete character, and what may be the start of a stop string."""
    held = whole[len(shown) :].rstrip("\ufffd")
    return whole.startswith(shown) and any(stop.startswith(held) for stop in ("", *stops))


def _first_misnamed(rows: Any, true_rows: Any) -> int | None:
    """Returns the first position whose logprobs give a token the wrong text."""
    for index, (said, true) in enumerate(zip(rows or (), true_rows or (), strict=False)):
        entries = (said or {}).items()
        if any(entry.decoded_token not in (None, true[i].decoded_token) for i, entry in entries):
            return index
    return None


def _first_wrong_row(name: str, rows: Any, true_rows: Any) -> int | None:
    if name.endswith("logprobs"):
        return _first_unequal(rows, true_rows, _same_logprobs)
    return _first_unequal(np.asarray(rows), np.asarray(true_rows), _same_bits)


def _first_unequal(
    first: Any, second: Any, same: Callable[[Any, Any], bool] = lambda a, b: a == b
) -> int | None:
    """Returns the first index that differs, which may be the shorter sequence's length."""
    for index, pair in enumerate(zip(first, second, strict=False)):
        if not same(*pair):
            return index
    return None if len(first) == len(second) else min(len(first), len(second))


def _same_bits(row: Any, true_row: Any) -> bool:
    return bool(
        (row.dtype, row.shape) == (true_row.dtype, true_row.shape)
        and row.tobytes() == true_row.tobytes()
    )


def _same_logprobs(said: dict[int, Logprob] | None, true: dict[int, Logprob] | None) -> bool:
    if said is None or true is None:
        return said is true
    return said.keys() == true.keys() and all(
        entry.logprob == true[token].logprob and entry.rank in (None, true[token].rank)
        for token, entry in said.items()
    )
