"""`samebit verify MODEL FILE`, or `samebit verify MODEL -i INPUT -o OUTPUT` for a batch."""

import argparse
import os
from collections import Counter
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, NamedTuple

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.api.outputs import RequestOutput
from samebit.frontend.cli import serving

if TYPE_CHECKING:
    from samebit.frontend.async_llm import AsyncLLM
    from samebit.frontend.exactness.verify import Verification
    from samebit.frontend.protocols.service import Service

_LINES_AT_ONCE = 64
_VERIFIED, _FAILED, _OTHER_MODEL = "verified", "failed", "from another model"
_ERROR = "error"


class _Entry(NamedTuple):
    label: str
    outputs: list[RequestOutput]
    problem: str | None = None
    remark: str | None = None
    other_fingerprint: bool = False
    is_error: bool = False
    lora_request: LoRARequest | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if every result is verified, and with 1 if any is not."
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("file", metavar="FILE", nargs="?", help="results from save_outputs")
    batch = parser.add_argument_group("the files of a run-batch, in place of FILE")
    batch.add_argument("-i", "--input-file", metavar="FILE", help="its requests")
    batch.add_argument("-o", "--output-file", metavar="FILE", help="its results; only read")
    serving.add_reply_arguments(parser)
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> int:
    import uvloop

    paths = [args.input_file, args.output_file] if args.file is None else [args.file]
    if None in paths or (args.file and (args.input_file or args.output_file or args.chat_template)):
        raise ValueError("give either a FILE of saved results, or a batch's -i and -o")
    for path in paths:
        os.stat(path)  # a wrong name is reported before the wait for the model
    with serving.open_service(args, EngineArgs.from_cli_args(args), wait=True) as service:
        entries = _saved(service, args.file) if args.file else _batch(service, args)
        counts = uvloop.run(_verify_all(service.engine, entries))
    num_errors = counts.pop(_ERROR, 0)
    if not counts:
        raise ValueError(f"{paths[-1]} holds no results" + ", only errors" * bool(num_errors))
    faults = [f"{counts[kind]:,} {kind}" for kind in (_FAILED, _OTHER_MODEL) if counts[kind]]
    print(", ".join([f"{counts[_VERIFIED]:,} of {counts.total():,} {_VERIFIED}", *faults]))
    if num_errors:  # or an error put in the place of an answer would pass unseen
        print(f"lines that hold an error, and so were not checked: {num_errors:,}")
    return 1 if faults else 0


async def _saved(service: "Service", path: str) -> AsyncIterator[_Entry]:
    from samebit.frontend.exactness.records import read_records

    adapters = {service.engine.fingerprint_with(a): a for a in service.adapters.by_name.values()}
    for number, output in read_records(path):
        if isinstance(output, ValueError):
            yield _Entry(f"line {number}", [], str(output))
        else:
            yield _Entry(f"line {number}", [output], lora_request=adapters.get(output.fingerprint))


async def _batch(service: "Service", args: argparse.Namespace) -> AsyncIterator[_Entry]:
    from samebit.frontend.batch.audit import audit

    async for found in audit(service, args.input_file, args.output_file):
        yield _Entry(
            f"line {found.line} ({found.custom_id!r})",
            found.outputs,
            found.problem,
            found.remark,
            found.other_fingerprint,
            found.is_error,
            found.lora_request,
        )


async def _verify_all(engine: "AsyncLLM", entries: AsyncIterator[_Entry]) -> Counter[str]:
    counts: Counter[str] = Counter()
    group: list[_Entry] = []
    async for entry in entries:
        group.append(entry)
        if len(group) == _LINES_AT_ONCE:
            counts.update(await _verify_group(engine, group))
            group = []
    counts.update(await _verify_group(engine, group))
    return counts


async def _verify_group(engine: "AsyncLLM", group: list[_Entry]) -> list[str]:
    outputs = [output for entry in group for output in entry.outputs]
    adapters = [entry.lora_request for entry in group for _ in entry.outputs]
    verdicts = iter(await engine.verify(outputs, lora_request=adapters))
    return [_report(entry, [next(verdicts) for _ in entry.outputs]) for entry in group]


def _report(entry: _Entry, verdicts: "list[Verification]") -> str:
    """Prints what there is to say about one line, and returns the heading it is counted under."""
    notes = [entry.remark] if entry.remark else []
    outcome = _ERROR if entry.is_error else _VERIFIED
    if entry.problem:
        notes, outcome = [entry.problem], _OTHER_MODEL if entry.other_fingerprint else _FAILED
    for output, verdict in zip(entry.outputs, verdicts, strict=True):
        if verdict.reason:
            has_choice = verdict.choice is not None and len(output.outputs) > 1
            notes.append(f"choice {verdict.choice}: " * has_choice + verdict.reason)
        if not verdict.ok:
            outcome = _OTHER_MODEL if verdict.other_fingerprint else _FAILED
    for note in notes:
        # The file may be a stranger's, and must not be able to write lines of its own here.
        note = "".join(c if c.isprintable() else repr(c)[1:-1] for c in note)
        print(f"{entry.label}: {note}", flush=True)
    return outcome
