"""Ties a batch's results to its input, so that verifying their records verifies the files."""

import os
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec

from samebit.frontend.api.errors import RequestFailedError
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.async_llm import AsyncLLM
from samebit.frontend.batch.input_file import Entry, InputFile
from samebit.frontend.batch.output_file import Result, read_results
from samebit.frontend.batch.runner import answer_entry, explain_stray, reply_id
from samebit.frontend.exactness.records import from_record
from samebit.frontend.server.encoding import encode
from samebit.frontend.server.errors import ApiError
from samebit.frontend.server.generation import Generation
from samebit.frontend.server.service import ReplyMeta, Service


@dataclass
class Claim:
    """A result. It is true if it has no problem and the engine verifies its outputs."""

    custom_id: str | None
    line: int  # of the output file; of the input file for a result that is missing
    outputs: list[RequestOutput] = field(default_factory=list)
    problem: str | None = None
    other_fingerprint: bool = False  # then `problem` says so, and nothing was checked
    is_error: bool = False  # then it claims nothing


async def audit(
    engine: AsyncLLM,
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    chat_template: str | None = None,
) -> AsyncIterator[Claim]:
    """A claim for each result, and for each line without one."""
    with closing(InputFile(Path(input_path), engine.args.limits)) as source:
        for number, result in read_results(Path(output_path)):
            if result is None:
                continue
            entry = source.check_off(result.samebit.request_sha256)
            claim = Claim(result.custom_id, number)
            if result.error and not (result.response and result.response.status_code == 200):
                claim.is_error = True
            elif entry is None:
                claim.problem = f"it {explain_stray(result, source)}"
                if changed := source.find(result.custom_id):
                    source.check_off(changed.digest)
            elif result.samebit.fingerprint != engine.fingerprint:
                claim.other_fingerprint = True
                claim.problem = (
                    f"its fingerprint is {result.samebit.fingerprint!r}, "
                    f"and this engine's is {engine.fingerprint!r}"
                )
            else:
                try:
                    claim.outputs = await _tie(engine, chat_template, entry, result)
                except (ApiError, ValueError, RequestFailedError) as error:
                    claim.problem = str(error)
            yield claim
        for entry in source.missing():
            problem = f"line {entry.number} of the input has no result"
            yield Claim(entry.custom_id, entry.number, problem=problem)


async def _tie(
    engine: AsyncLLM, chat_template: str | None, entry: Entry, result: Result
) -> list[RequestOutput]:
    """Write the reply anew from the input line and the records, and compare it with the stored."""
    response = result.response
    stored = response.body if response and response.status_code == 200 else None
    if entry.problem or not isinstance(stored, dict):
        raise ValueError("its response does not belong to its input line")
    if result.custom_id != entry.custom_id:
        raise ValueError(f"it answers custom_id {entry.custom_id!r}")
    outputs = list(map(from_record, result.samebit.records))
    # The name that the model was served under is no part of a result.
    name = stored.get("model") or msgspec.json.decode(entry.body).get("model")
    service = Service(
        engine=engine, model_names=(str(name),), chat_template=chat_template, wait=True
    )
    seeds = {index: output.seed for index, output in enumerate(outputs)}
    created = stored.get("created", 0)
    if type(created) is not int or not 0 <= created < 2**37:
        raise ValueError("response.body.created is not a time")
    meta = ReplyMeta(reply_id(entry), created, lambda index: seeds.get(index, 0))
    reply = await answer_entry(service, entry, meta)
    if isinstance(reply, Generation):
        _check_records(reply, outputs)
        try:
            reply = await reply.render(outputs)
        except (LookupError, OverflowError, ValueError):
            raise ValueError("its records are not those of a finished request") from None
    made = msgspec.json.decode(encode(reply))
    if stored.get("system_fingerprint") == engine.fingerprint:  # before it covered the settings
        made["system_fingerprint"] = engine.fingerprint
    if path := _first_difference(stored, made, "body"):
        raise ValueError(f"response.{path} was changed")
    return outputs


def _check_records(generation: Generation[Any, Any], outputs: list[RequestOutput]) -> None:
    if len(outputs) != len(generation.states):
        raise ValueError(f"it has {len(outputs)} records for {len(generation.states)} prompts")
    for state, output in zip(generation.states, outputs, strict=True):
        if output.prompt_token_ids != state.prompt_token_ids:
            raise ValueError("the input line has another prompt than the one that was answered")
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
                hint = "; is --max-model-len the run's?" if name == "max_tokens" else ""
                raise ValueError(
                    f"the input line gives {name} {asked!r}, but {used!r} was used{hint}"
                )


def _first_difference(stored: Any, made: Any, path: str) -> str | None:
    if isinstance(stored, dict) and isinstance(made, dict) and stored.keys() == made.keys():
        parts = [(stored[key], made[key], f"{path}.{key}") for key in made]
    elif isinstance(stored, list) and isinstance(made, list) and len(stored) == len(made):
        parts = [(stored[i], made[i], f"{path}[{i}]") for i in range(len(made))]
    else:
        return None if stored == made else path
    return next((_first_difference(*part) for part in parts if part[0] != part[1]), None)
