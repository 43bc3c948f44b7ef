"""Answers the lines of a batch file that its output file lacks."""

import asyncio
import sys
from dataclasses import replace
from functools import partial

import msgspec

from samebit.frontend.batch.answer import answer, reply_id
from samebit.frontend.batch.input_file import Entry, InputFile
from samebit.frontend.batch.output_file import OutputFile
from samebit.frontend.batch.receipt import Receipt
from samebit.frontend.batch.results import Result, digest_of
from samebit.frontend.batch.resume import Progress, digest_settings, resume
from samebit.frontend.progress import ProgressBar
from samebit.frontend.protocols.bodies import find_images
from samebit.frontend.protocols.errors import ApiError, to_api_error
from samebit.frontend.protocols.generation import Generation
from samebit.frontend.protocols.service import ReplyMeta, Service

# The work in flight for each replica: 1,024 sequences keep its steps full, and bound the memory.
_MAX_OPEN_BYTES = 64 << 20
_SEQUENCE_BYTES = 64 << 10
_IMAGE_BYTES = 4 << 20  # once it is decoded and resized, however small its file or URL


async def run_batch(
    service: Service, source: InputFile, output: OutputFile, progress: Progress
) -> None:
    await resume(service, source, output, progress)
    sizes: dict[asyncio.Task[None], int] = {}  # of the lines in flight
    finished: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    open_bytes, max_open_bytes = 0, _MAX_OPEN_BYTES * service.engine.args.data_parallel_size

    async def run_line(entry: Entry) -> None:
        result = await _run_entry(service, entry)
        if result.error:
            result.samebit.settings_sha256 = digest_settings(service)
        output.append(result)
        progress.count(result)
        progress.num_new += 1
        bar.update()

    async def reap() -> int:
        task = await finished.get()
        task.result()
        return sizes.pop(task)

    done = progress.num_answers + progress.num_errors + progress.num_passed_over
    pause = 0.1 if sys.stderr.isatty() else 10.0  # a log file keeps every redrawing
    with ProgressBar(total=len(source), initial=done, unit="line", mininterval=pause) as bar:
        try:
            for entry in source.missing():
                while open_bytes >= max_open_bytes:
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
    """Estimates the memory that a line takes while it runs, before the line is checked."""
    fields = msgspec.json.decode(entry.body or b"{}")
    lists = [fields.get(name) for name in ("prompt", "input", "documents", "text_2")]
    prompts = [p for given in lists if isinstance(given, list) for p in given if type(p) is not int]
    n = fields.get("n")
    num_sequences = max(1, len(prompts)) * (max(1, n) if isinstance(n, int) else 1)
    num_images = len([*find_images(fields)])
    return len(entry.body) + num_sequences * _SEQUENCE_BYTES + num_images * _IMAGE_BYTES


async def _run_entry(service: Service, entry: Entry) -> Result:
    engine_seed = service.engine.args.seed
    seeds = None if engine_seed is None else partial(_derive_seed, engine_seed, entry.custom_id)
    meta = ReplyMeta(reply_id(entry), seed_of_prompt=seeds)
    receipt, place = Receipt(service, meta), f"line {entry.number}: "
    receipt.model = entry.model
    try:
        if entry.problem:
            raise ApiError(entry.problem, code="invalid_line")
        reply = await answer(service, entry, replace(meta, on_output=receipt.watch))
        if isinstance(reply, Generation):
            receipt.generation = reply
            reply = await reply.render(await reply.run())
        result = receipt.answered(reply)
    except Exception as cause:
        error = to_api_error(cause)
        # No fault of this line, so it stays missing and the next run tries it again.
        if error.status >= 500:
            raise
        result = receipt.failed(error, place)
        result.response = None if entry.problem else result.response
    result.id, result.custom_id = f"batch_req_{meta.id}", entry.custom_id
    result.samebit.request_sha256 = entry.digest
    return result


def _derive_seed(engine_seed: int, custom_id: str | None, prompt_index: int) -> int:
    """Returns a seed from the line's name. The engine's count of requests restarts on resuming."""
    return int(digest_of([engine_seed, custom_id, prompt_index])[:13], 16)
