"""`samebit verify FILE`, or `samebit verify -i INPUT -o OUTPUT` for a batch."""

import argparse
import asyncio
import json
import shlex
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.lora import LoRARequest
from samebit.frontend.async_llm import AsyncLLM
from samebit.frontend.batch.audit import Finding, audit
from samebit.frontend.batch.engines import Paths, Wanted, by_engine, safe_arguments, safe_settings
from samebit.frontend.batch.stored import Stored, read_batch, read_file
from samebit.frontend.batch.verdict import FALSE, INCOMPLETE, Check, Outcome, Verdict
from samebit.frontend.cli import serving
from samebit.frontend.protocols.service import Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] (FILE | -i IN -o OUT) [options]"
    parser.epilog = (
        "Loads the model and flags that the file names; those given here go over them. Exits with "
        f"0 if every request has a result that was checked in full, with {FALSE} if any result is "
        f"false, and with {INCOMPLETE} if none is false but some could not be checked."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="in place of the model that the file names")
    add("file", metavar="FILE", nargs="?", help="a server's --record, or a file of save_outputs")
    add("-i", "--input-file", metavar="IN", type=Path, help="the requests of a run-batch")
    add("-o", "--output-file", metavar="OUT", type=Path, help="its results, which are only read")
    folders: dict[str, Any] = dict(metavar="FOLDER", type=Path, action="append", default=[])
    add("--weights", **folders, help="an update of the weights; repeat it, in the run's order")
    add("--allow-path", **folders, help="also load what the file names in here; may be repeated")
    serving.add_arguments(parser)
    parser.set_defaults(typed={})


def run(args: argparse.Namespace) -> int:
    if args.file is None and args.output_file is None:
        args.file, args.model = args.typed.pop("model", None), None
    path = Path(args.file) if args.file else args.output_file
    if path is None or (args.file and args.output_file):
        raise ValueError("give either a FILE of results, or a batch's -i and -o")
    # A wrong name or flag is reported before the wait for the model.
    for each in filter(None, (path, args.input_file, *args.weights, *args.allow_path)):
        each.expanduser().stat()
    limits = EngineArgs.from_cli_args(argparse.Namespace(**vars(args) | {"model": ""})).limits
    lines = read_batch(args.input_file, path, limits) if args.input_file else read_file(path)
    verdict = _Verifier(args, path).check(lines)
    if not verdict:
        raise ValueError(f"{path} holds no results")
    print(verdict)
    return verdict.status


class _Verifier:
    """Loads each engine that the lines need, and prints what there is to say about each line."""

    def __init__(self, args: argparse.Namespace, path: Path) -> None:
        self._args, self._path = args, path
        self._paths = Paths(args.allow_path, args.download_dir)
        self._verdict = Verdict()
        self._told: set[str] = set()

    def check(self, lines: Iterable[Stored]) -> Verdict:
        failures, has_loaded = [], False
        for wanted, its_lines in by_engine(self._args.typed, lines):
            with ExitStack() as stack:
                try:
                    service = wanted and self._load(wanted, stack)
                except (ValueError, OSError) as error:
                    service = None
                    failures.append(_printable(f"{self._path}: {error}"))
                if service:
                    has_loaded = True
                    asyncio.run(self._audit(service, its_lines))
                    continue
                for stored in its_lines:
                    checks = [Check(Outcome.OTHER_MODEL)] if stored.has_claim else []
                    self._report(Finding.of(stored, *checks))
        if failures and not has_loaded:
            raise ValueError(failures[0])
        for failure in failures:
            self._tell(f"some lines were not checked; {failure}")
        return self._verdict

    def _load(self, wanted: Wanted, stack: ExitStack) -> Service:
        def refuse(reason: str) -> None:
            if self._args.model is None:
                raise ValueError(reason)
            self._tell(f"going without a flag of {self._path}: {reason}")

        arguments = safe_arguments(wanted.named, self._paths, refuse) | wanted.derived
        settings = safe_settings(wanted.replies)
        args = argparse.Namespace(**vars(self._args) | arguments)
        if args.model is None:
            raise ValueError("it names no model, as older results do not; give the MODEL before it")
        engine_args = EngineArgs.from_cli_args(args)
        self._tell(
            f"loading {shlex.quote(args.model)}{_as_flags(arguments | settings)}", once=False
        )
        service = stack.enter_context(serving.open_service(args, engine_args, wait=True))
        self._tell(f"loaded the fingerprint {service.engine.fingerprint}", once=False)
        service = replace(service, model_names=tuple(args.served_model_name or ()))
        return replace(service, **{k: v for k, v in settings.items() if not getattr(service, k)})

    async def _audit(self, service: Service, lines: Iterable[Stored]) -> None:
        """Each update is laid over those before it, and checks the lines that still wait."""
        engine, updates = service.engine, self._args.weights
        load_adapter = partial(self._load_adapter, engine)
        for folder in updates:
            waiting: list[Stored] = []
            async for finding in audit(service, lines, load_adapter):
                if finding.outcome in (Outcome.OTHER_MODEL, Outcome.OTHER_RELEASE):
                    waiting.append(finding.stored)
                else:
                    self._report(finding)
            if not (lines := waiting):
                return
            try:
                await engine.update_weights(folder)
                self._tell(f"{folder} gives the fingerprint {engine.fingerprint}", once=False)
            except (ValueError, OSError) as error:
                self._tell(f"going without --weights {folder}: {error}")
        async for finding in audit(service, lines, load_adapter):
            self._report(finding)

    async def _load_adapter(self, engine: AsyncLLM, path: str) -> LoRARequest | None:
        if not self._paths.allow(path):
            self._tell(
                f"going without the adapter {path!r}, which is outside this folder and the hub's "
                "cache; give it or a copy in --lora-modules, or its folder as --allow-path"
            )
            return None
        self._tell(f"loading the adapter {path!r}")
        try:
            return await engine.pin_adapter(LoRARequest(path, 1, path))
        except RequestError as error:
            self._tell(str(error))
            return None

    def _report(self, finding: Finding) -> None:
        stored, outcome, notes = finding
        self._verdict.add(stored.line, outcome, is_error=stored.is_error)
        name = "" if stored.custom_id is None else f" ({stored.custom_id!r})"
        for note in notes:
            print(f"line {stored.line}{name}: {_printable(note)}", flush=True)

    def _tell(self, message: str, *, once: bool = True) -> None:
        if not (once and message in self._told):
            self._told.add(message)
            print(_printable(message), file=sys.stderr, flush=True)


def _as_flags(arguments: dict[str, Any]) -> str:
    """Shows all that the file decides, a chat template too, as it shapes what counts as true."""
    shown = [f"{name}={json.dumps(value)}" for name, value in arguments.items() if name != "model"]
    return f" with {', '.join(shown)}" if shown else ""


def _printable(text: str) -> str:
    """The file may be a stranger's, and must not be able to write lines of its own here."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
