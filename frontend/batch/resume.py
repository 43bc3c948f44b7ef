"""Finds what earlier runs of a batch have done, and whether this run may add to it."""

from collections import defaultdict
from dataclasses import dataclass, field

import samebit
from samebit.frontend.batch.audit import had_other_settings
from samebit.frontend.batch.input_file import Entry, InputFile, digest_of
from samebit.frontend.batch.output_file import OutputFile, Result, read_results
from samebit.frontend.protocols.service import Service

_SAMPLES_FOR_EACH_ROUTE = 4
_SAME_SETTINGS = (
    "use that run's --chat-template, --generation-config and other flags that shape a reply, or "
    "another output file"
)


@dataclass
class Progress:
    num_answers: int = 0
    num_errors: int = 0
    num_new: int = 0
    # The rest is about earlier runs.
    # Of their answers: the model's name in the line, the fingerprint and the system_fingerprint.
    fingerprints: set[tuple[str | None, str, str | None]] = field(default_factory=set)
    # Format 1 has no system_fingerprint, so a few generations of each route stand in for it.
    samples: dict[str, list[tuple[Entry, Result]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    torn_line: int | None = None  # the output file's last, if an interrupt cut it short
    dropped_lines: set[int] = field(default_factory=set)  # of the output file
    errors: list[tuple[str | None, int, int]] = field(default_factory=list)  # settings, in, out

    def count(self, result: Result) -> None:
        self.num_errors += result.error is not None
        self.num_answers += result.error is None

    def note_answer(self, entry: Entry, result: Result) -> None:
        made = result.samebit
        self.fingerprints.add((entry.model, made.fingerprint, made.system_fingerprint))
        is_sample = made.system_fingerprint is None and made.records
        if is_sample and len(self.samples[entry.url]) < _SAMPLES_FOR_EACH_ROUTE:
            self.samples[entry.url].append((entry, result))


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
                progress.note_answer(entry, result)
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
    await _check_same_model(service, output, progress)
    # Other flags may have mended an error's cause, such as a limit or the model's name.
    settings = digest_settings(service)
    for settings_then, input_line, output_line in progress.errors:
        if settings_then != settings:
            source.reopen(input_line)
            progress.dropped_lines.add(output_line)
            progress.num_errors -= 1
    output.tidy(progress.dropped_lines, progress.torn_line)


async def _check_same_model(service: Service, output: OutputFile, progress: Progress) -> None:
    for model, fingerprint, system_fingerprint in sorted(progress.fingerprints, key=str):
        own = service.fingerprints(model)
        if fingerprint != own.engine and not _is_former(service, model, fingerprint):
            raise ValueError(
                f"{output.path} holds results of fingerprint {fingerprint!r}, but this engine's is "
                f"{own.engine!r}; use the same model, dtype and adapters, or another output file"
            )
        if system_fingerprint not in (None, own.system):
            raise ValueError(
                f"{output.path} holds results of system_fingerprint {system_fingerprint!r}, but "
                f"this run's is {own.system!r}; {_SAME_SETTINGS}"
            )
    for url, samples in progress.samples.items():
        if all([await had_other_settings(service, *sample) for sample in samples]):
            raise ValueError(
                f"{output.path} holds results of {url} with other prompts or sampling defaults "
                f"than this run would give them; {_SAME_SETTINGS}"
            )


def _is_former(service: Service, model: str | None, fingerprint: str) -> bool:
    former = model not in service.adapters.by_name and service.engine.with_former_tokenizer()
    return bool(former and former.fingerprint == fingerprint)


def digest_settings(service: Service) -> str:
    adapters = [(name, service.fingerprints(name).engine) for name in service.adapters.by_name]
    arguments, names = repr(service.engine.args), [*service.model_names, *adapters]
    return digest_of([samebit.__version__, service.fingerprint, arguments, names])
