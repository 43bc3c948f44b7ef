"""Runs and audits batch files in this process."""

import asyncio
import json
from collections import Counter
from contextlib import closing

from samebit.frontend.api.limits import Limits
from samebit.frontend.batch.audit import audit
from samebit.frontend.batch.input_file import InputFile
from samebit.frontend.batch.output_file import OutputFile
from samebit.frontend.batch.resume import take_stock
from samebit.frontend.batch.runner import run_batch
from samebit.frontend.batch.stored import read_batch
from samebit.frontend.batch.verdict import Outcome
from samebit.frontend.protocols.service import Service
from tests.engines import collect
from tests.servers import strict_json


def read(path):
    return [strict_json(text) for text in path.read_bytes().splitlines()]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


class Batch:
    """Two files and an engine, run as the command runs them."""

    def __init__(self, engine, folder):
        self.engine = engine
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("".join(f"{text}\n" for text in lines))

    def run(self, lines=None, name="tiny", **settings):
        if lines is not None:
            self.write(lines)
        service = Service(engine=self.engine, model_names=(name,), wait=True, **settings)
        with closing(InputFile(self.input, Limits())) as source, OutputFile(self.output) as output:
            asyncio.run(run_batch(service, source, output, take_stock(source, output)))
        return self.results()

    def results(self):
        return read(self.output)

    def audit(self, **settings):
        service = Service(engine=self.engine, model_names=("tiny",), wait=True, **settings)
        return asyncio.run(collect(audit(service, read_batch(self.input, self.output, Limits()))))

    def findings(self, **settings):
        return {finding.stored.custom_id: finding for finding in self.audit(**settings)}

    def outcomes(self):
        return Counter(finding.outcome for finding in self.audit())

    def problems(self, **settings):
        """What is wrong with each result of this release, which is never counted apart."""
        findings = self.findings(**settings)
        assert all(each.outcome is not Outcome.OTHER_RELEASE for each in findings.values())
        return {
            name: "" if each.outcome is Outcome.VERIFIED else "; ".join(each.notes)
            for name, each in findings.items()
        }
