"""Ties a batch's results to its input, so that verifying their records verifies the files."""

import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import msgspec

from samebit.frontend.api.errors import RequestFailedError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.batch import format_1
from samebit.frontend.batch.answer import answer, reply_id
from samebit.frontend.batch.input_file import Entry, InputFile
from samebit.frontend.batch.output_file import Result, read_results
from samebit.frontend.exactness.records import from_record
from samebit.frontend.exactness.verify import FORMER_TOKENIZATION
from samebit.frontend.protocols.encoding import encode
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.service import ReplyMeta, Service

_HINT = "; give the run's --chat-template, --generation-config and other flags that shape a reply"


@dataclass
class Finding:
    """About one result. It is true if it has no problem and the engine verifies its outputs."""

    custom_id: str | None
    line: int  # of the output file; of the input file for a result that is missing
    outputs: list[RequestOutput] = field(default_factory=list)
    problem: str | None = None
    remark: str | None = None  # worth telling, and no fault
    other_fingerprint: bool = False  # then `problem` says so, and nothing was checked
    is_error: bool = False  # then it claims nothing
    lora_request: LoRARequest | None = None  # to verify its outputs with


class _OtherRequest(ValueError):
    """A record has another prompt or other parameters than its input line gives here."""


_FAULTS = (ApiError, ValueError, RequestFailedError)


async def audit(
    service: Service, input_path: str | os.PathLike[str], output_path: str | os.PathLike[str]
) -> AsyncIterator[Finding]:
    """A finding for each result, and for each line without one."""
    with closing(InputFile(Path(input_path), service.engine.args.limits)) as source:
        for number, result in read_results(Path(output_path)):
            if result is None:
                continue
            digest = result.samebit.request_sha256
            entry = source.check_off(digest)
            finding = Finding(result.custom_id, number)
            if result.error and not (result.response and result.response.status_code == 200):
                finding.is_error = True
            elif entry is None:
                finding.problem = f"it {source.explain_stray(result.custom_id, digest)}"
                if changed := source.find(result.custom_id):
                    source.check_off(changed.digest)
            else:
                await _examine(service, entry, result, finding)
            yield finding
        for entry in source.missing():
            problem = f"line {entry.number} of the input has no result"
            yield Finding(entry.custom_id, entry.number, problem=problem)


async def had_other_settings(service: Service, entry: Entry, result: Result) -> bool:
    """Whether a stored generation began from another request than its line gives here."""
    for candidate in _candidates(service, entry, result):
        try:
            await _tie(candidate, entry, result)
        except _OtherRequest:
            continue
        except _FAULTS:
            pass  # a matter for the audit
        return False
    return True


def _candidates(service: Service, entry: Entry, result: Result) -> Iterator[Service]:
    """The services that can have made a result: this one, then one with the old tokenization."""
    if result.samebit.fingerprint == service.fingerprints(entry.model).engine:
        yield service
    if entry.model in service.adapters.by_name:
        return
    former = result.samebit.format_version == 1 and service.engine.with_former_tokenizer()
    if former and result.samebit.fingerprint == former.fingerprint:
        yield replace(service, engine=former)


async def _examine(service: Service, entry: Entry, result: Result, finding: Finding) -> None:
    problems, own = [], service.fingerprints(entry.model)
    finding.lora_request = service.adapters.by_name.get(entry.model or "")
    for candidate in _candidates(service, entry, result):
        try:
            finding.outputs = await _tie(candidate, entry, result)
        except _FAULTS as error:
            problems.append(str(error))
        else:
            if candidate is not service and not finding.outputs:  # or their verdicts will say so
                finding.remark = FORMER_TOKENIZATION
            return
    if problems:
        had_other_flags = result.samebit.system_fingerprint not in (None, own.system)
        finding.problem = problems[-1] + _HINT * had_other_flags
    else:
        finding.other_fingerprint = True
        finding.problem = (
            f"its fingerprint is {result.samebit.fingerprint!r}, "
            f"and this engine's is {own.engine!r}"
        )


async def _tie(service: Service, entry: Entry, result: Result) -> list[RequestOutput]:
    """Write the reply anew from the input line and the records, and compare it with the stored."""
    response, provenance = result.response, result.samebit
    stored = response.body if response and response.status_code == 200 else None
    if entry.problem or not isinstance(stored, dict):
        raise ValueError("its response does not belong to its input line")
    if result.custom_id != entry.custom_id:
        raise ValueError(f"it answers custom_id {entry.custom_id!r}")
    is_first_format = provenance.format_version == 1
    label = provenance.fingerprint if is_first_format else provenance.system_fingerprint or ""
    if label.partition("-")[0] != provenance.fingerprint:
        raise ValueError("its system_fingerprint does not start with its fingerprint")
    outputs = list(map(from_record, provenance.records))
    body = msgspec.json.decode(entry.body)
    # The name that the model was served under is no part of a result.
    service = replace(service, model_names=(str(stored.get("model") or body.get("model")),))
    seeds = {index: output.seed for index, output in enumerate(outputs)}
    created = stored.get("created", provenance.created or int(time.time()))
    if type(created) is not int or not 0 <= created < 2**37:
        raise ValueError("response.body.created is not a time")
    meta = ReplyMeta(reply_id(entry), created, lambda index: seeds.get(index, 0))
    write = _write_first_format if is_first_format and body.get("messages") else _write
    made = await write(service, entry.url, body, meta, outputs)
    # Settings that do not touch this line need not be the run's.
    made |= {"system_fingerprint": label} if "system_fingerprint" in made else {}
    if path := _first_difference(stored, made, "body", is_first_format):
        raise ValueError(f"response.{path} was changed")
    return outputs


async def _write(
    service: Service, url: str, body: dict[str, Any], meta: ReplyMeta, outputs: list[RequestOutput]
) -> dict[str, Any]:
    reply = await answer(service, url, body, meta)
    if isinstance(reply, Generation):
        _check_records(reply, outputs)
        try:
            reply = await reply.render(outputs)
        except (LookupError, OverflowError, ValueError):
            raise ValueError("its records are not those of a finished request") from None
    return msgspec.json.decode(encode(reply), type=dict[str, Any])


async def _write_first_format(
    service: Service, url: str, body: dict[str, Any], meta: ReplyMeta, outputs: list[RequestOutput]
) -> dict[str, Any]:
    tokenizer = service.require_codec().chat_tokenizer
    try:
        restated = format_1.restate(body, tokenizer, service.chat_template, meta)
    except Exception as error:  # a template is a program, and can fail in any way
        raise _OtherRequest(f"its messages cannot be written out: {error}") from None
    plain = Service(
        engine=service.engine,
        model_names=service.model_names,
        chat_template=format_1.VERBATIM_TEMPLATE,
        wait=True,
    )
    reply = await _write(plain, url, restated, meta, outputs)
    if outputs:
        format_1.add_calls(reply, body, meta)
    return reply


def _check_records(generation: Generation[Any, Any], outputs: list[RequestOutput]) -> None:
    if len(outputs) != len(generation.states):
        raise ValueError(f"it has {len(outputs)} records for {len(generation.states)} prompts")
    for state, output in zip(generation.states, outputs, strict=True):
        if output.prompt_token_ids != state.prompt_token_ids:
            raise _OtherRequest("the input line has another prompt than the one that was answered")
        if [choice.index for choice in output.outputs] != list(range(state.params.n)):
            raise ValueError(f"it does not hold each of its {state.params.n} choices once")
        # The engine verifies an unfinished output as far as it goes, but a batch never holds one.
        if any(choice.finish_reason not in ("stop", "length") for choice in output.outputs):
            raise ValueError("it was cut short before the model had finished")
        names = [parameter.name for parameter in fields(state.params)]
        # The engine's context cuts max_tokens, which is no matter to outputs that stop short of it.
        most = state.params.max_tokens
        if all(c.finish_reason == "stop" and len(c.token_ids) <= most for c in output.outputs):
            names.remove("max_tokens")
        for name in names:
            asked, used = getattr(state.params, name), getattr(output.sampling_params, name)
            if asked != used:
                message = f"the input line gives {name} {asked!r}, but {used!r} was used"
                if name == "max_tokens":
                    raise ValueError(f"{message}; is --max-model-len the run's?")
                raise _OtherRequest(message)


def _first_difference(stored: Any, made: Any, path: str, is_first_format: bool) -> str | None:
    if isinstance(stored, dict) and isinstance(made, dict):
        if is_first_format and "logprobs" not in path:
            made = {k: v for k, v in made.items() if k in stored or k in format_1.REPLY_KEYS}
        if stored.keys() != made.keys():
            return path
        parts = [(stored[key], made[key], f"{path}.{key}") for key in made]
    elif isinstance(stored, list) and isinstance(made, list) and len(stored) == len(made):
        parts = [(stored[i], made[i], f"{path}[{i}]") for i in range(len(made))]
    else:
        return None if stored == made else path
    found = (_first_difference(*part, is_first_format) for part in parts if part[0] != part[1])
    return next(filter(None, found), None)
