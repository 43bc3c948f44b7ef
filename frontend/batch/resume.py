"""Finds what earlier runs of a batch have done, and whether this run may add to it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from samebit import __version__
from samebit.frontend.batch.audit import audit
from samebit.frontend.batch.input_file import Entry, InputFile
from samebit.frontend.batch.output_file import OutputFile, read_results
from samebit.frontend.batch.results import Result, digest_of
from samebit.frontend.batch.stored import Stored, pair
from samebit.frontend.batch.verdict import Outcome
from samebit.frontend.protocols.service import Service

_SAMPLES_OF_EACH_KIND = 8


@dataclass
class Progress:
    num_answers: int = 0
    num_errors: int = 0
    num_new: int = 0
    num_passed_over: int = 0
    # The rest is about earlier runs.
    # Of this release's answers: the model's name in the line, and the two fingerprints.
    fingerprints: set[tuple[str | None, str, str | None]] = field(default_factory=set)
    # Of other releases' answers: the first few for each of those and each route.
    samples: dict[object, list[Stored]] = field(default_factory=lambda: defaultdict(list))
    torn_line: int | None = None  # the output file's last, if an interrupt cut it short
    dropped_lines: set[int] = field(default_factory=set)  # of the output file
    errors: list[tuple[str | None, int, int]] = field(default_factory=list)  # settings, in, out

    def count(self, result: Result) -> None:
        self.num_errors += result.error is not None
        self.num_answers += result.error is None

    def note_answer(self, number: int, entry: Entry, result: Result) -> None:
        made = result.samebit
        kind = (entry.model, made.fingerprint, made.system_fingerprint)
        if made.release == __version__:
            self.fingerprints.add(kind)
        elif len(samples := self.samples[kind, entry.url]) < _SAMPLES_OF_EACH_KIND:
            samples.append(pair(number, entry, result))


def pass_over(source: InputFile, earlier: Path) -> int:
    """Check off the lines that have a result in another file, and return their number."""
    digests = (result.samebit.request_sha256 for _, result in read_results(earlier) if result)
    if not (count := sum(source.check_off(digest) is not None for digest in digests)):
        raise ValueError(f"{earlier} holds the results of another input; name another file")
    return count


def take_stock(source: InputFile, output: OutputFile) -> Progress:
    """Check off the results of earlier runs, and refuse a file that holds any others.

    An error whose input line has since been mended or removed is dropped; an answer never is.
    """
    progress = Progress()
    is_related, stale_line = False, None
    for number, result in read_results(output.path) if output.is_resumable else ():
        if result is None:
            progress.torn_line = number
            continue
        changed = source.find(result.custom_id)
        if entry := source.check_off(result.samebit.request_sha256):
            is_related = True
            progress.count(result)
            if result.error is None:
                progress.note_answer(number, entry, result)
            else:
                progress.errors.append((result.samebit.settings_sha256, entry.number, number))
        elif result.error is not None:
            is_related, stale_line = is_related or changed is not None, number
            progress.dropped_lines.add(number)
        else:
            cause = source.explain_stray(result.custom_id, result.samebit.request_sha256)
            raise ValueError(
                f"{output.path} line {number} {cause}; delete that line or name another output file"
            )
    if stale_line and not is_related:
        raise ValueError(f"{output.path} holds the results of another input; name another file")
    return progress


async def resume(
    service: Service, source: InputFile, output: OutputFile, progress: Progress
) -> None:
    _check_fingerprints(service, output, progress)
    await _check_samples(service, output, progress)
    # Other flags may have mended an error's cause, such as a limit or the model's name.
    settings = digest_settings(service)
    for settings_then, input_line, output_line in progress.errors:
        if settings_then != settings:
            source.reopen(input_line)
            progress.dropped_lines.add(output_line)
            progress.num_errors -= 1
    output.tidy(progress.dropped_lines, progress.torn_line)


def _check_fingerprints(service: Service, output: OutputFile, progress: Progress) -> None:
    for model, fingerprint, system_fingerprint in sorted(progress.fingerprints, key=str):
        own = service.fingerprints(model, [fingerprint])
        if fingerprint != own.engine:
            raise ValueError(
                f"{output.path} holds results of fingerprint {fingerprint!r}, but this engine's is "
                f"{own.engine!r}; use the same model, dtype, quantization, KV cache dtype, "
                "adapters and device (or --emulate), or another output file"
            )
        if system_fingerprint != own.system:
            raise ValueError(
                f"{output.path} holds results of system_fingerprint {system_fingerprint!r}, but "
                f"this run's is {own.system!r}; use that run's --chat-template, "
                "--generation-config and other flags that shape a reply, or another output file"
            )


async def _check_samples(service: Service, output: OutputFile, progress: Progress) -> None:
    """Audits a few lines of other releases, whose fingerprints say nothing of their rules."""
    samples = (stored for kind in progress.samples.values() for stored in kind)
    async for stored, outcome, notes in audit(service, samples):
        if outcome is not Outcome.VERIFIED:
            raise ValueError(
                f"{output.path} is from another release, and this run would not have written its "
                f"line {stored.line} ({notes[-1]}). To keep it and write the lines that it lacks "
                f"to a new file, run with --missing-from {output.path} -o NEW"
            )


def digest_settings(service: Service) -> str:
    adapters = [(name, service.fingerprints(name).engine) for name in service.adapters.by_name]
    arguments, names = repr(service.engine.args), [*service.model_names, *adapters]
    return digest_of([__version__, service.fingerprint, arguments, names])
