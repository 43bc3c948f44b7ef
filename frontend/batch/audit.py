"""Checks stored results, in three steps that know no older release.

1. The tokens follow from each record's ids, parameters and seed.
2. The ids spell the record's prompt, and today's rules give a request those ids and parameters.
3. The reply says what the tokens say.

The engine's `verify` takes a record through all three, and this module adds the request and reply.
Another release may have had other rules for steps 2 and 3, so its results are then counted apart.
That is never a pass, as anyone can write an old version number. An error is checked by sending its
request again.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import fields, replace
from datetime import timedelta, timezone
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np

from samebit import __version__
from samebit.frontend.api.errors import EngineDeadError, ImageOutOfReachError, RequestFailedError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.batch.answer import answer, reply_id
from samebit.frontend.batch.claims import first_difference
from samebit.frontend.batch.input_file import Entry
from samebit.frontend.batch.results import DISCONNECTED, Result
from samebit.frontend.batch.stored import Stored, fingerprints_of
from samebit.frontend.batch.verdict import Check, Outcome, worst
from samebit.frontend.exactness.verify import BUILT_OTHERWISE, Verification, advice_on
from samebit.frontend.protocols.adapters import ServedAdapters
from samebit.frontend.protocols.encoding import encode
from samebit.frontend.protocols.errors import ApiError, to_api_error
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.routes import Answer
from samebit.frontend.protocols.service import ReplyMeta, Service
from samebit.frontend.results.request_state import RequestState

_LINES_AT_ONCE = 64
# The first releases lacked these parameters, which today's rules fill in unasked.
_NEWER_PARAMS = ("suppress_tokens", "extra_eos_token_ids", "reasoning_start", "reasoning_end")
_HINT = "; give the run's --chat-template, --generation-config and other flags that shape a reply"
_FAILED_WHILE_RUNNING = 422
_MAX_PIXEL_GAP = 8  # of 255 levels; a larger one is not put down to decoding and resizing

LoadAdapter = Callable[[str], Awaitable[LoRARequest | None]]


class Finding(NamedTuple):
    stored: Stored
    outcome: Outcome
    notes: list[str]  # the faults, and what is worth telling

    @classmethod
    def of(cls, stored: Stored, *checks: Check) -> "Finding":
        checks = (stored.known, *checks) if stored.known else checks
        notes = dict.fromkeys(note for _, note in checks if note)
        return cls(stored, worst(*(outcome for outcome, _ in checks)), list(notes))


class _Forged(Exception):
    """No release can have written the result."""


class _ResizedOtherwise(Exception):
    """A request's images give nearly the recorded pixels, as under another image library."""


async def audit(
    service: Service, lines: Iterable[Stored], load_adapter: LoadAdapter | None = None
) -> AsyncIterator[Finding]:
    """Yields a finding for each line, in their order, under the engine's present weights.

    A line with tokens of several weights passes once it has been audited under each. A service
    with no `model_names` takes any name. `load_adapter` is asked for the paths that lines name.
    """
    lines, auditor = iter(lines), _Auditor(service, load_adapter)
    while group := list(islice(lines, _LINES_AT_ONCE)):
        for finding in await asyncio.gather(*map(auditor.check, group)):
            yield finding


class _Auditor:
    def __init__(self, service: Service, load_adapter: LoadAdapter | None) -> None:
        self._service = service
        self._load_adapter = load_adapter
        self._serving = lru_cache(16)(self._make_service)  # each studies the template once

    async def check(self, stored: Stored) -> Finding:
        if not stored.has_claim:
            return Finding.of(stored)
        adapter = await self._find_adapter(stored)
        checks = await _check_records(self._service, stored, adapter)
        if stored.exchange and not {Outcome.FAILED, Outcome.OTHER_MODEL} & {o for o, _ in checks}:
            try:
                service = self._service_for(*stored.exchange, adapter)
                check = _check_error if stored.is_error else _check_answer
                checks.append(await check(service, stored, *stored.exchange))
            except _Forged as error:
                checks.append(Check(Outcome.FAILED, str(error)))
        return Finding.of(stored, *checks)

    async def _find_adapter(self, stored: Stored) -> LoRARequest | None:
        service, path = self._service, stored.setup and stored.setup.adapter
        if stored.exchange:
            name = stored.exchange[0].model
            if name in service.adapters.by_name or not (name and path):
                return service.adapters.by_name.get(name or "")
            if name in service.model_names:
                return None
        # One name may have stood for many adapters in turn, as in training.
        for adapter in service.adapters.by_name.values():
            if service.fingerprint_among(stored.fingerprints, adapter) in stored.fingerprints:
                return adapter
        return await self._load_adapter(path) if path and self._load_adapter else None

    def _service_for(self, entry: Entry, result: Result, adapter: LoRARequest | None) -> Service:
        """Returns the service as this request met it."""
        names = self._service.model_names
        if result.reply is not None or not names:  # the name that it was served under is no result
            names = (str((result.reply or {}).get("model") or entry.model),)
        return self._serving(names, adapter and entry.model, adapter, result.samebit.time_zone)

    def _make_service(
        self,
        names: tuple[str, ...],
        adapter_name: str | None,
        adapter: LoRARequest | None,
        zone: tuple[int, str] | None,
    ) -> Service:
        adapters = ServedAdapters()
        if adapter_name and adapter:
            adapters.by_name[adapter_name] = adapter
        if zone and abs(zone[0]) >= 24 * 3600:
            raise _Forged("samebit.time_zone is not a time zone")
        time_zone = zone and timezone(timedelta(seconds=zone[0]), zone[1])
        return replace(self._service, model_names=names, adapters=adapters, time_zone=time_zone)


async def _check_records(
    service: Service, stored: Stored, adapter: LoRARequest | None
) -> list[Check]:
    if not stored.records:
        return []
    own = service.fingerprint_among(stored.fingerprints, adapter)
    verdicts = await service.engine.verify(stored.records, lora_request=adapter)
    judged = list(zip(stored.records, verdicts, strict=True))
    of_own = [verdict for record, verdict in judged if own in fingerprints_of(record)]
    if of_own and all(verdict.ok or verdict.partly_true for verdict in of_own):
        stored.confirmed.add(own)
    return [_read_verdict(stored, record, verdict) for record, verdict in judged]


def _read_verdict(stored: Stored, record: RequestOutput, verdict: Verification) -> Check:
    has_choice = verdict.choice is not None and len(record.outputs) > 1
    note = f"choice {verdict.choice}: " * has_choice + (verdict.reason or "")
    if not verdict.ok and stored.confirmed >= fingerprints_of(record):  # in earlier turns
        note = "" if _has_finished(record) else "it did not finish"
    elif verdict.other_release:
        return Check(Outcome.OTHER_RELEASE, note)
    elif verdict.other_fingerprint:
        if stored.confirmed and (lacking := fingerprints_of(record) - stored.confirmed):
            note = f"its other tokens are true, but those of {', '.join(sorted(lacking))} remain"
        return Check(Outcome.OTHER_MODEL, note)
    elif not verdict.ok:
        return Check(Outcome.FAILED, note)
    if stored.is_error:  # whether the error cut it short is for `_check_error` to say
        return Check(Outcome.VERIFIED)
    return Check(Outcome.VERIFIED if _has_finished(record) else Outcome.UNFINISHED, note)


def _has_finished(record: RequestOutput) -> bool:
    return all(choice.finish_reason in ("stop", "length") for choice in record.outputs)


def _of_another_model(service: Service, stored: Stored, entry: Entry, result: Result) -> str:
    """Says how the line's fingerprint differs from the engine's, or returns "" if it does not."""
    made = result.samebit
    own = service.fingerprints(entry.model, [made.fingerprint]).engine
    if made.fingerprint == own or made.fingerprint in stored.confirmed:
        return ""
    note = f"its fingerprint is {made.fingerprint!r}, and this engine's is {own!r}"
    engine = service.engine
    advice = advice_on(made.arithmetic, engine.model_info.arithmetic, engine.args.emulate)
    return f"{note}; {advice}" if advice else note


async def _send_again(
    service: Service, entry: Entry, result: Result, seeds: Sequence[int]
) -> Answer:
    """Prepares the request at the time and with the seeds that it had."""
    created = (result.reply or {}).get("created", result.samebit.created or int(time.time()))
    if type(created) is not int or not 0 <= created < 2**37:
        raise _Forged("response.body.created is not a time")
    meta = ReplyMeta(reply_id(entry), created, lambda i: seeds[i] if i < len(seeds) else 0)
    return await answer(service, entry, meta, may_stream=result.request is not None)


async def _check_error(service: Service, stored: Stored, entry: Entry, result: Result) -> Check:
    """A result with no response claims only that the request fails in some way."""
    status = result.response and result.response.status_code
    must_run = status in (None, _FAILED_WHILE_RUNNING)  # other errors come before the model runs
    if status == DISCONNECTED or (stored.records and not must_run):
        cause = "its client went away" if status == DISCONNECTED else f"it ended with a {status}"
        return Check(Outcome.UNFINISHED, f"{cause} before the model had finished")
    if status and (other_model := _of_another_model(service, stored, entry, result)):
        return Check(Outcome.OTHER_MODEL, other_model)
    try:
        reply = await _send_again(service, entry, result, result.samebit.seeds)
        if isinstance(reply, Generation) and must_run:
            await reply.run()
    except (EngineDeadError, _Forged):
        raise
    except Exception as cause:
        error = to_api_error(cause)
        if status in (None, error.status):
            return Check(Outcome.RECURS)
        return Check(Outcome.UNCHECKED, f"it holds a {status}, but now fails otherwise: {error}")
    return Check(Outcome.SUCCEEDS, "it holds an error, but its request now succeeds")


async def _check_answer(service: Service, stored: Stored, entry: Entry, result: Result) -> Check:
    """Checks a request and reply against their true records. Without records it runs again."""
    made, other_model = result.samebit, _of_another_model(service, stored, entry, result)
    is_ours = made.release == __version__
    if is_ours and other_model:
        return Check(Outcome.OTHER_MODEL, other_model)
    try:
        await _compare(service, entry, result, stored.records)
    except (ImageOutOfReachError, _ResizedOtherwise) as error:
        return Check(Outcome.UNCHECKED, f"the tokens are true to the recorded pixels, but {error}")
    except (ApiError, ValueError, RequestFailedError) as error:
        has_same_settings = made.system_fingerprint == service.system_fingerprint(made.fingerprint)
        fault = str(error) + _HINT * (not has_same_settings)
        if is_ours:
            return Check(Outcome.FAILED, fault)
        if stored.records:
            return Check(Outcome.OTHER_RELEASE, f"{BUILT_OTHERWISE}: {fault}")
        if other_model:
            return Check(Outcome.OTHER_MODEL, other_model)
        return Check(Outcome.OTHER_RELEASE, f"this release answers the request otherwise: {fault}")
    if other_model:
        return Check(Outcome.OTHER_RELEASE, f"this engine gives the same reply, but {other_model}")
    return Check(Outcome.VERIFIED)


async def _compare(
    service: Service, entry: Entry, result: Result, records: list[RequestOutput]
) -> None:
    """Builds the reply anew from the request and the records, and raises at any difference."""
    assert result.reply is not None
    reply = await _send_again(service, entry, result, [record.seed for record in records])
    gap = 0
    if isinstance(reply, Generation):
        if result.samebit.release != __version__ and len(records) == len(reply.states):
            given = zip(records, reply.states, strict=True)
            records = [await _upgraded(service, entry, r, state.params) for r, state in given]
        _compare_requests(reply, records)
        if (gap := max(map(_pixel_gap, reply.states, records))) > _MAX_PIXEL_GAP:
            raise ValueError("the request gives other images than those that were answered")
        try:
            reply = await reply.render(records)
        except (LookupError, OverflowError, RequestFailedError, ValueError):
            raise _Forged("its records are not those of a finished request") from None
    elif records:
        raise _Forged("it has records, but its request generates nothing")
    if path := first_difference(result.reply, msgspec.json.decode(encode(reply))):
        raise ValueError(f"response.{path} differs")
    if gap:
        raise _ResizedOtherwise(f"the request's images give pixels here that differ by up to {gap}")


async def _upgraded(
    service: Service, entry: Entry, record: RequestOutput, asked: SamplingParams
) -> RequestOutput:
    """Gives another release's record the parameters that it lacks, if they change nothing in it."""
    used = record.sampling_params
    added = {name: getattr(asked, name) for name in _NEWER_PARAMS if getattr(used, name) is None}
    if used.structured_outputs and asked.structured_outputs:
        spelled_end = asked.structured_outputs.spelled_end
        added["structured_outputs"] = replace(used.structured_outputs, spelled_end=spelled_end)
    upgraded = replace(record, sampling_params=replace(used, **added))
    if upgraded.sampling_params == used:
        return record
    adapter = service.adapters.by_name.get(entry.model or "")
    (verdict,) = await service.engine.verify([upgraded], lora_request=adapter)
    return upgraded if verdict.ok else record


def _pixel_gap(state: RequestState, record: RequestOutput) -> int:
    """Returns the largest difference between the request's pixels and the record's."""
    own, recorded = state.tiles, record.prompt_tiles
    if [(t.height, t.width) for t in own] != [(t.height, t.width) for t in recorded]:
        return 255
    pairs = (
        np.frombuffer(a.pixels + b.pixels, np.uint8) for a, b in zip(own, recorded, strict=True)
    )
    return max((int(np.ptp(pair.reshape(2, -1), axis=0).max()) for pair in pairs), default=0)


def _compare_requests(generation: Generation, records: list[RequestOutput]) -> None:
    if len(records) != len(generation.states):
        raise _Forged(f"it has {len(records)} records for {len(generation.states)} prompts")
    for state, record in zip(generation.states, records, strict=True):
        if record.prompt_token_ids != state.prompt_token_ids:
            raise ValueError("the request gives another prompt than the one that was answered")
        names = [each.name for each in fields(state.params) if each.name != "output_kind"]
        # The engine's context cuts max_tokens, which is no matter to outputs that stop short of it.
        most = state.params.max_tokens
        if all(c.finish_reason != "length" and len(c.token_ids) <= most for c in record.outputs):
            names.remove("max_tokens")
        for name in names:
            asked, used = getattr(state.params, name), getattr(record.sampling_params, name)
            if asked != used:
                hint = "; is --max-model-len the run's?" * (name == "max_tokens")
                raise ValueError(f"the request gives {name} {asked!r}, not {used!r}{hint}")
