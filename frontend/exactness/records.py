"""Saves results as JSONL, one record a line, and loads them again with the same bits.

The structs here are the format. They stand apart from the public result types, so that those can
grow while every file ever saved still opens.
"""

import base64
import math
import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

import msgspec
import numpy as np
from msgspec import Meta, Struct, structs

from samebit.frontend.api.outputs import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    WeightSpan,
    to_tensor,
)
from samebit.frontend.api.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from samebit.frontend.api.prompts import ImageTile
from samebit.frontend.api.setup import Setup
from samebit.frontend.exactness.jsonl import read_lines

if TYPE_CHECKING:
    import torch

# Version 2 adds a prompt's literal spans, and 3 its images and the spans of several weights. A
# record is written in the lowest version that holds it, so that the most releases can read it.
FORMAT_VERSION = 3
_VERSION_KEY = "samebit_record"

_Float = float | Literal["-inf", "inf", "nan"]  # JSON has no numbers for these three
_Position = list[tuple[int, _Float, int | None, str | None]]  # id, logprob, rank, decoded token


class NewerFormatError(ValueError):
    """A line may well be true, but only a later release can read it."""

    def __init__(self, what: str, version: int, latest: int) -> None:
        super().__init__(
            f"the {what} has format version {version}, and this release reads "
            f"versions 1 to {latest}; upgrade Samebit"
        )


class _Span(Struct):
    start: int
    fingerprint: str


class _Array(Struct):
    dtype: Literal["float32"]
    shape: list[Annotated[int, Meta(ge=0)]]
    data: bytes  # little-endian, in row order; base64 in JSON


class _Choice(Struct, kw_only=True, omit_defaults=True):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None = None
    cumulative_logprob: _Float | None = None
    logprobs: list[_Position] | None = None
    logits: _Array | None = None
    hidden_states: _Array | None = None
    spans: list[_Span] = []  # only where some token is not of the record's fingerprint


class _Record(Struct, kw_only=True, omit_defaults=True):
    release: str | None = None  # of Samebit; the first records name none
    request_id: str
    fingerprint: str
    arithmetic: str | None = None  # the first records name none
    seed: int
    prompt: str | None
    prompt_literal_spans: list[tuple[int, int]] = []
    prompt_token_ids: list[int]
    prompt_tiles: list[bytes] = []  # PNG files
    sampling_params: dict[str, Any]  # every field, so that no later default can alter a record
    finished: bool
    num_cached_tokens: int = 0
    outputs: list[_Choice]
    prompt_logprobs: list[_Position | None] | None = None
    prompt_logits: _Array | None = None
    prompt_hidden_states: _Array | None = None
    samebit_setup: Setup | None = None  # in a file of its own; a batch's line has one for all


def save_outputs(
    outputs: RequestOutput | Iterable[RequestOutput], path: str | os.PathLike[str]
) -> None:
    """Writes the results of `generate` or `chat`. After an error, an older file is still whole."""
    outputs = [outputs] if isinstance(outputs, RequestOutput) else outputs
    lines = (
        msgspec.json.encode(to_record(output) | _setup_of(output)) + b"\n" for output in outputs
    )
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device cannot be replaced
        with open(path, "wb") as file:
            file.writelines(lines)
        return
    target = Path(path).resolve()
    partial = target.with_name(f".samebit-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            file.writelines(lines)
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _setup_of(output: RequestOutput) -> dict[str, Setup]:
    if (setup := output.setup) and output.lora_request:
        setup = structs.replace(setup, adapter=output.lora_request.path)
    return {"samebit_setup": setup} if setup else {}


def load_outputs(path: str | os.PathLike[str]) -> list[RequestOutput]:
    """Reads what `save_outputs` wrote. A bad line is a ValueError that gives its number."""
    outputs = []
    for line in read_lines(path):
        try:
            outputs.append(from_record(line.parse()))
        except ValueError as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
    return outputs


def to_record(output: RequestOutput) -> dict[str, Any]:
    """Returns a result as plain data that any strict JSON writer takes."""
    if not isinstance(output, RequestOutput):
        raise ValueError(f"only a RequestOutput can be saved, not a {type(output).__name__}")
    params, has_spans = output.sampling_params, not output.has_one_fingerprint
    record = _Record(
        release=output.release,
        request_id=output.request_id,
        fingerprint=output.fingerprint,
        arithmetic=output.arithmetic,
        prompt_tiles=list(map(_pack_tile, output.prompt_tiles)),
        seed=output.seed,
        prompt=output.prompt,
        prompt_literal_spans=output.prompt_literal_spans,
        prompt_token_ids=output.prompt_token_ids,
        sampling_params=asdict(params) | {"output_kind": params.output_kind.name},
        finished=output.finished,
        num_cached_tokens=output.num_cached_tokens,
        outputs=[_pack_choice(choice, has_spans) for choice in output.outputs],
        prompt_logprobs=_pack_logprobs(output.prompt_logprobs),
        prompt_logits=_pack_array(output.prompt_logits),
        prompt_hidden_states=_pack_array(output.prompt_hidden_states),
    )
    version = 3 if has_spans or record.prompt_tiles else 2 if record.prompt_literal_spans else 1
    return {_VERSION_KEY: version, **msgspec.to_builtins(record, str_keys=True)}


def from_record(data: object) -> RequestOutput:
    """Reads a record. Keys that the format lacks, such as a user's reward, are passed over."""
    if not isinstance(data, dict) or _VERSION_KEY not in data:
        is_batch = isinstance(data, dict) and "custom_id" in data
        hint = "; it is a line of a batch, or of a server's record" if is_batch else ""
        raise ValueError(f'this is not a saved result, as it has no "{_VERSION_KEY}" key{hint}')
    if type(version := data[_VERSION_KEY]) is not int or version < 1:
        raise ValueError(f'the record is malformed: "{_VERSION_KEY}" must be an integer from 1')
    if version > FORMAT_VERSION:
        raise NewerFormatError("record", version, FORMAT_VERSION)
    try:
        record = msgspec.convert(data, _Record)
    except msgspec.ValidationError as error:
        raise ValueError(f"the record is malformed: {error}") from None
    return RequestOutput(
        release=record.release,
        request_id=record.request_id,
        fingerprint=record.fingerprint,
        arithmetic=record.arithmetic,
        seed=record.seed,
        prompt=record.prompt,
        prompt_literal_spans=record.prompt_literal_spans,
        prompt_token_ids=record.prompt_token_ids,
        prompt_tiles=list(map(_unpack_tile, record.prompt_tiles)),
        sampling_params=_unpack_params(record.sampling_params),
        finished=record.finished,
        num_cached_tokens=record.num_cached_tokens,
        outputs=[_unpack_choice(choice) for choice in record.outputs],
        prompt_logprobs=_unpack_logprobs(record.prompt_logprobs),
        prompt_logits=_unpack_array(record.prompt_logits),
        prompt_hidden_states=_unpack_array(record.prompt_hidden_states),
        setup=record.samebit_setup,
    )


class EncodedArray(TypedDict):
    dtype: str
    shape: list[int]
    data: str  # base64 of little-endian values, in row order


def encode_array(array: Any) -> EncodedArray:
    """Encodes a tensor or a NumPy array as arrays travel in records and over HTTP."""
    values = np.asarray(array, "<f4")
    data = base64.b64encode(values.tobytes()).decode()
    return {"dtype": "float32", "shape": list(values.shape), "data": data}


def _pack_array(array: "torch.Tensor | None") -> Any:
    return None if array is None else encode_array(array)


def _unpack_array(array: _Array | None) -> "torch.Tensor | None":
    if array is None:
        return None
    if len(array.data) != 4 * math.prod(array.shape):
        raise ValueError(f"an array of shape {array.shape} cannot have {len(array.data):,} bytes")
    return to_tensor(np.frombuffer(array.data, "<f4").astype(np.float32).reshape(array.shape))


def _pack_tile(tile: ImageTile) -> bytes:
    from samebit.frontend.images.files import tile_to_png

    return tile_to_png(tile)


def _unpack_tile(data: bytes) -> ImageTile:
    from samebit.frontend.images.files import tile_from_png

    try:
        return tile_from_png(data)
    except ValueError as error:
        raise ValueError(f"the record is malformed: one of its prompt_tiles {error}") from None


def _pack_choice(choice: CompletionOutput, has_spans: bool) -> _Choice:
    total = choice.cumulative_logprob
    return _Choice(
        index=choice.index,
        text=choice.text,
        token_ids=choice.token_ids,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        cumulative_logprob=None if total is None else _pack_float(total),
        logprobs=_pack_logprobs(choice.logprobs),
        logits=_pack_array(choice.logits),
        hidden_states=_pack_array(choice.hidden_states),
        spans=[_Span(span.start, span.fingerprint) for span in choice.spans if has_spans],
    )


def _unpack_choice(choice: _Choice) -> CompletionOutput:
    total = choice.cumulative_logprob
    return CompletionOutput(
        index=choice.index,
        text=choice.text,
        token_ids=choice.token_ids,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        cumulative_logprob=None if total is None else float(total),
        logprobs=_unpack_logprobs(choice.logprobs),
        logits=_unpack_array(choice.logits),
        hidden_states=_unpack_array(choice.hidden_states),
        spans=[WeightSpan(span.start, span.fingerprint) for span in choice.spans],
    )


def _pack_float(value: float) -> Any:
    return value if math.isfinite(value) else str(value)


def _pack_logprobs(positions: Iterable[dict[int, Logprob] | None] | None) -> Any:
    """Packs each position as a list, since tools that rewrite JSON may sort an object's keys."""

    def pack(position: dict[int, Logprob]) -> list[list[Any]]:
        return [
            [token, _pack_float(entry.logprob), entry.rank, entry.decoded_token]
            for token, entry in position.items()
        ]

    return None if positions is None else [None if p is None else pack(p) for p in positions]


def _unpack_logprobs(positions: Iterable[_Position | None] | None) -> Any:
    def unpack(position: _Position) -> dict[int, Logprob]:
        entries = {
            token: Logprob(float(value), rank, text) for token, value, rank, text in position
        }
        if len(entries) != len(position):
            raise ValueError("the record is malformed: one position scores a token twice")
        return entries

    return None if positions is None else [None if p is None else unpack(p) for p in positions]


def _unpack_params(packed: dict[str, Any]) -> SamplingParams:
    if unknown := packed.keys() - {field.name for field in fields(SamplingParams)}:
        raise ValueError(f"sampling_params has {min(unknown)!r}, which this release does not know")
    given = dict(packed)
    try:
        if "output_kind" in given:
            given["output_kind"] = RequestOutputKind[given["output_kind"]]
        if (constraint := given.get("structured_outputs")) is not None:
            # Older records lack this key, which matters only where a thought has an end.
            constraint = {"spelled_end": not {**constraint}.get("reasoning_end"), **constraint}
            given["structured_outputs"] = StructuredOutputsParams(**constraint)
        return SamplingParams(**given)
    except (KeyError, TypeError) as error:
        raise ValueError(f"sampling_params is malformed: {error}") from None
