"""Checks stored results, in three steps that know no older release.

1. The tokens follow from each record's ids, parameters and seed.
2. The ids spell the record's prompt, and today's rules give a request those ids and parameters.
3. The reply says what the tokens say.

The engine's `verify` takes a record through all three, and this module adds the request and reply.
Another release may have had other rules for steps 2 and 3, so its results are then counted apart.
That is never a pass, as anyone can write an old version number.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import fields, replace
from enum import Enum
from itertools import islice
from typing import NamedTuple

import msgspec

from samebit import __version__
from samebit.frontend.api.errors import RequestFailedError
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.batch.answer import answer, reply_id
from samebit.frontend.batch.claims import first_difference
from samebit.frontend.batch.input_file import Entry
from samebit.frontend.batch.output_file import Result
from samebit.frontend.batch.stored import Stored
from samebit.frontend.exactness.verify import BUILT_OTHERWISE, Verification, advice_on
from samebit.frontend.protocols.encoding import encode
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.service import ReplyMeta, Service

_LINES_AT_ONCE = 64
_HINT = "; give the run's --chat-template, --generation-config and other flags that shape a reply"


class Outcome(Enum):
    """A line has the last of these that any of its checks gives."""

    VERIFIED = "verified"
    OTHER_RELEASE = "from a release with other rules"
    OTHER_MODEL = "from another model"
    FAILED = "failed"
    ERROR = "error"  # the line holds one, so nothing was checked


class Finding(NamedTuple):
    stored: Stored
    outcome: Outcome
    notes: list[str]  # the faults, and what is worth telling


class _Forged(Exception):
    """No release can have written the result."""


async def audit(service: Service, lines: Iterable[Stored]) -> AsyncIterator[Finding]:
    """Yields a finding for each line, in their order."""
    lines = iter(lines)
    while group := list(islice(lines, _LINES_AT_ONCE)):
        for finding in await asyncio.gather(*(_check(service, stored) for stored in group)):
            yield finding


async def _check(service: Service, stored: Stored) -> Finding:
    if stored.is_error:
        return Finding(stored, Outcome.ERROR, [])
    if stored.problem:
        return Finding(stored, Outcome.FAILED, [stored.problem])
    checks = await _check_records(service, stored)
    if stored.exchange and all(o in (Outcome.VERIFIED, Outcome.OTHER_RELEASE) for o, _ in checks):
        checks.append(await _check_exchange(service, *stored.exchange, stored.records))
    outcome = max((outcome for outcome, _ in checks), key=list(Outcome).index)
    return Finding(stored, outcome, list(dict.fromkeys(note for _, note in checks if note)))


async def _check_records(service: Service, stored: Stored) -> list[tuple[Outcome, str]]:
    if not stored.records:
        return []
    engine, adapters = service.engine, service.adapters.by_name
    if stored.exchange:
        adapter = adapters.get(stored.exchange[0].model or "")
    else:
        by_fingerprint = {engine.fingerprint_with(each): each for each in adapters.values()}
        adapter = by_fingerprint.get(stored.records[0].fingerprint)
    verdicts = await engine.verify(stored.records, lora_request=adapter)
    return list(map(_read_verdict, stored.records, verdicts))


def _read_verdict(record: RequestOutput, verdict: Verification) -> tuple[Outcome, str]:
    has_choice = verdict.choice is not None and len(record.outputs) > 1
    note = f"choice {verdict.choice}: " * has_choice + (verdict.reason or "")
    if verdict.other_release:
        return Outcome.OTHER_RELEASE, note
    if verdict.other_fingerprint:
        return Outcome.OTHER_MODEL, note
    return Outcome.VERIFIED if verdict.ok else Outcome.FAILED, note


async def _check_exchange(
    service: Service, entry: Entry, result: Result, records: list[RequestOutput]
) -> tuple[Outcome, str]:
    """Checks a request and reply against their true records. Without records it runs again."""
    made, own = result.samebit, service.fingerprints(entry.model)
    other_model = f"its fingerprint is {made.fingerprint!r}, and this engine's is {own.engine!r}"
    if advice := advice_on(made.arithmetic, service.engine.model_info.arithmetic):
        other_model += f"; {advice}"
    is_ours, is_same_model = made.release == __version__, made.fingerprint == own.engine
    if is_ours and not is_same_model:
        return Outcome.OTHER_MODEL, other_model
    try:
        await _compare(service, entry, result, records)
    except _Forged as error:
        return Outcome.FAILED, str(error)
    except (ApiError, ValueError, RequestFailedError) as error:
        fault = str(error) + _HINT * (made.system_fingerprint != own.system)
        if is_ours:
            return Outcome.FAILED, fault
        if records:
            return Outcome.OTHER_RELEASE, f"{BUILT_OTHERWISE}: {fault}"
        if is_same_model:
            return Outcome.OTHER_RELEASE, f"this release answers the request otherwise: {fault}"
        return Outcome.OTHER_MODEL, other_model
    if not is_same_model:
        return Outcome.OTHER_RELEASE, f"this engine gives the same reply, but {other_model}"
    return Outcome.VERIFIED, ""


async def _compare(
    service: Service, entry: Entry, result: Result, records: list[RequestOutput]
) -> None:
    """Builds the reply anew from the request and the records, and raises at any difference."""
    stored, body = result.reply, msgspec.json.decode(entry.body)
    assert stored is not None
    # The name that the model was served under is no part of a result.
    service = replace(service, model_names=(str(stored.get("model") or body.get("model")),))
    created = stored.get("created", result.samebit.created or int(time.time()))
    if type(created) is not int or not 0 <= created < 2**37:
        raise _Forged("response.body.created is not a time")
    seeds = {index: record.seed for index, record in enumerate(records)}
    meta = ReplyMeta(reply_id(entry), created, lambda index: seeds.get(index, 0))
    reply = await answer(service, entry.url, body, meta)
    if isinstance(reply, Generation):
        _compare_requests(reply, records)
        try:
            reply = await reply.render(records)
        except (LookupError, OverflowError, ValueError):
            raise _Forged("its records are not those of a finished request") from None
    if path := first_difference(stored, msgspec.json.decode(encode(reply))):
        raise ValueError(f"response.{path} differs")


def _compare_requests(generation: Generation, records: list[RequestOutput]) -> None:
    if len(records) != len(generation.states):
        raise _Forged(f"it has {len(records)} records for {len(generation.states)} prompts")
    # The engine verifies an unfinished output as far as it goes, but a batch never holds one.
    if any(c.finish_reason not in ("stop", "length") for each in records for c in each.outputs):
        raise _Forged("it was cut short before the model had finished")
    for state, record in zip(generation.states, records, strict=True):
        if record.prompt_token_ids != state.prompt_token_ids:
            raise ValueError("the input line gives another prompt than the one that was answered")
        names = [each.name for each in fields(state.params) if each.name != "output_kind"]
        # The engine's context cuts max_tokens, which is no matter to outputs that stop short of it.
        most = state.params.max_tokens
        if all(c.finish_reason == "stop" and len(c.token_ids) <= most for c in record.outputs):
            names.remove("max_tokens")
        for name in names:
            asked, used = getattr(state.params, name), getattr(record.sampling_params, name)
            if asked != used:
                hint = "; is --max-model-len the run's?" * (name == "max_tokens")
                raise ValueError(f"the input line gives {name} {asked!r}, not {used!r}{hint}")
