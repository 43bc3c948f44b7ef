"""Answers the lines of a batch file that its output file lacks."""

import asyncio
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

import samebit
from samebit.frontend.batch.input_file import Entry, InputFile, digest_of
from samebit.frontend.batch.output_file import (
    FORMAT_VERSION,
    Failure,
    OutputFile,
    Provenance,
    Response,
    Result,
    read_results,
)
from samebit.frontend.exactness.records import to_record
from samebit.frontend.progress import ProgressBar
from samebit.frontend.server.encoding import encode
from samebit.frontend.server.errors import ApiError, to_api_error
from samebit.frontend.server.generation import Generation
from samebit.frontend.server.routes import POST_ROUTES, Answer
from samebit.frontend.server.service import ReplyMeta, Service

# The work in flight: 1,024 sequences keep the largest step full, and bound the memory.
_MAX_OPEN_BYTES = 64 << 20
_SEQUENCE_BYTES = 64 << 10


@dataclass
class Progress:
    num_answers: int = 0
    num_errors: int = 0
    num_new: int = 0
    # The rest is about earlier runs.
    fingerprints: set[str] = field(default_factory=set)  # of their answers
    dropped_lines: set[int] = field(default_factory=set)  # of the output file
    errors: list[tuple[str | None, int, int]] = field(default_factory=list)  # settings, in, out

    def count(self, result: Result) -> None:
        self.num_errors += result.error is not None
        self.num_answers += result.error is None


def take_stock(source: InputFile, output: OutputFile) -> Progress:
    """Check off the results of earlier runs, and refuse a file that holds any others.

    An error whose input line has since been mended or removed is dropped; an answer never is.
    """
    progress = Progress()
    is_related, stale_line = False, None
    for number, result in read_results(output.path) if output.is_resumable else ():
        if result is None:
            progress.dropped_lines.add(number)
            continue
        changed = source.find(result.custom_id)
        if entry := source.check_off(result.samebit.request_sha256):
            is_related = True
            progress.count(result)
            if result.error is None:
                progress.fingerprints.add(result.samebit.fingerprint)
            else:
                progress.errors.append((result.samebit.settings_sha256, entry.number, number))
        elif result.error is not None:
            is_related, stale_line = is_related or changed is not None, number
            progress.dropped_lines.add(number)
        else:
            raise ValueError(
                f"{output.path} line {number} {explain_stray(result, source)}; "
                "delete that line or name another output file"
            )
    if stale_line and not is_related:
        raise ValueError(f"{output.path} holds the results of another input; name another file")
    return progress


def explain_stray(result: Result, source: InputFile) -> str:
    """Why a result answers no line that still lacks one."""
    entry = source.find(result.custom_id)
    if entry is None:
        return f"answers custom_id {result.custom_id!r}, which {source.path} does not hold"
    if entry.digest == result.samebit.request_sha256:
        return f"answers custom_id {result.custom_id!r} a second time"
    return f"answers another request than {source.path} line {entry.number} now holds"


async def run_batch(
    service: Service, source: InputFile, output: OutputFile, progress: Progress
) -> None:
    _resume(service, source, output, progress)
    await _run_missing(service, source, output, progress)


def _resume(service: Service, source: InputFile, output: OutputFile, progress: Progress) -> None:
    if others := progress.fingerprints - {service.engine.fingerprint}:
        raise ValueError(
            f"{output.path} holds results of fingerprint {min(others)!r}, but this engine's is "
            f"{service.engine.fingerprint!r}; use the same model and dtype, or another output file"
        )
    # Other flags may have mended an error's cause, such as a limit or the model's name.
    settings = _digest_settings(service)
    for settings_then, input_line, output_line in progress.errors:
        if settings_then != settings:
            source.reopen(input_line)
            progress.dropped_lines.add(output_line)
            progress.num_errors -= 1
    output.tidy(progress.dropped_lines)


def _digest_settings(service: Service) -> str:
    engine, names, template = service.engine, service.model_names, service.chat_template
    return digest_of([samebit.__version__, engine.fingerprint, repr(engine.args), names, template])


async def _run_missing(
    service: Service, source: InputFile, output: OutputFile, progress: Progress
) -> None:
    sizes: dict[asyncio.Task[None], int] = {}  # of the lines in flight
    finished: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    open_bytes = 0

    async def run_line(entry: Entry) -> None:
        result = await _run_entry(service, entry)
        if result.error:
            result.samebit.settings_sha256 = _digest_settings(service)
        output.append(result)
        progress.count(result)
        progress.num_new += 1
        bar.update()

    async def reap() -> int:
        task = await finished.get()
        task.result()
        return sizes.pop(task)

    done = progress.num_answers + progress.num_errors
    pause = 0.1 if sys.stderr.isatty() else 10.0  # a log file keeps every redrawing
    with ProgressBar(total=len(source), initial=done, unit="line", mininterval=pause) as bar:
        try:
            for entry in source.missing():
                while open_bytes >= _MAX_OPEN_BYTES:
                    open_bytes -= await reap()
                task = asyncio.create_task(run_line(entry))
                task.add_done_callback(finished.put_nowait)
                sizes[task] = _weigh(entry)
                open_bytes += sizes[task]
            while sizes:
                await reap()
        finally:
            for task in sizes:
                task.cancel()
            await asyncio.gather(*sizes, return_exceptions=True)


def _weigh(entry: Entry) -> int:
    """A guess at a line's memory while it runs, made before the line is checked."""
    fields = msgspec.json.decode(entry.body or b"{}")
    lists = [fields.get(name) for name in ("prompt", "input", "documents", "text_2")]
    prompts = [p for given in lists if isinstance(given, list) for p in given if type(p) is not int]
    n = fields.get("n")
    num_sequences = max(1, len(prompts)) * (max(1, n) if isinstance(n, int) else 1)
    return len(entry.body) + num_sequences * _SEQUENCE_BYTES


async def answer_entry(service: Service, entry: Entry, meta: ReplyMeta) -> Answer:
    route = next((route for route in POST_ROUTES if entry.url in route.paths), None)
    if route is None:
        known = ", ".join(route.paths[0] for route in POST_ROUTES)
        raise ApiError(f"url {entry.url!r} is not one of {known}", param="url", status=404)
    fields = msgspec.json.decode(entry.body)
    if fields.get("stream") is True:
        raise ApiError("stream must be false in a batch file", param="stream")
    return await route.answer(service, fields, meta)


def reply_id(entry: Entry) -> str:
    return entry.digest[:32]


async def _run_entry(service: Service, entry: Entry) -> Result:
    provenance = Provenance(FORMAT_VERSION, entry.digest, service.engine.fingerprint)
    result = Result(f"batch_req_{reply_id(entry)}", entry.custom_id, None, None, provenance)
    if entry.problem:
        result.error = Failure("invalid_line", f"line {entry.number}: {entry.problem}")
        return result
    engine_seed = service.engine.args.seed
    seeds = None if engine_seed is None else partial(_derive_seed, engine_seed, entry.custom_id)
    try:
        body: Any = await answer_entry(
            service, entry, ReplyMeta(reply_id(entry), seed_of_prompt=seeds)
        )
        if isinstance(body, Generation):
            outputs = await body.run()
            body, provenance.records = await body.render(outputs), list(map(to_record, outputs))
        result.response = Response(200, reply_id(entry), msgspec.Raw(encode(body)))
    except Exception as cause:
        error = to_api_error(cause)
        # No fault of this line, so it stays missing and the next run tries it again.
        if error.status >= 500:
            raise
        result.response = Response(error.status, reply_id(entry), error.reply())
        result.error = Failure(error.code or "invalid_request", f"line {entry.number}: {error}")
    return result


def _derive_seed(engine_seed: int, custom_id: str | None, prompt_index: int) -> int:
    """The engine would count requests, and the count starts anew when a run is resumed."""
    return int(digest_of([engine_seed, custom_id, prompt_index])[:13], 16)
