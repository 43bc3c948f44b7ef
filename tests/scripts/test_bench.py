"""`python -m scripts.bench`: its turns, its arithmetic and its verdicts. No speed is asserted."""

import itertools
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import ttest_rel

from scripts.bench import machine, report
from scripts.bench.__main__ import parse_arguments
from scripts.bench.comparisons import Race
from scripts.bench.timing import Bench
from tests.programs import ROOT, run_python


def test_the_command_finds_its_benchmarks():
    settings = parse_arguments(["streams", "histories", "--threads=1"])
    assert settings == {"names": ["streams", "histories"], "threads": 1}


def test_contestants_rotate_after_a_warm_up_and_a_busy_machine_is_disclosed(monkeypatch):
    monkeypatch.setattr(machine, "wait_until_idle", lambda: None)
    monkeypatch.setattr(machine, "others_seconds", itertools.count().__next__)
    bench, order = Bench(threads=1, rounds=2), []
    runs = [lambda seed, name=name: order.append(name) or seed / 2 for name in "abc"]
    assert "Other work" not in report.section("calm", [], bench)
    assert bench.take_turns(runs) == [[0.5, 1.0]] * 3
    assert "".join(order) == "abc" + "bca" + "cba"  # so each follows both others
    assert "during 6 turns" in report.section("busy", [], bench)


def test_the_interval_is_that_of_paired_rounds():
    ours, theirs = [1.0, 4.1, 2.0, 2.9], [1.1, 4.4, 2.3, 3.1]
    interval = ttest_rel(np.log(theirs), np.log(ours)).confidence_interval()
    assert report.paired_ratio(ours, theirs)[1:] == pytest.approx(np.exp(interval))
    assert "inside the interval" in report.speedup("", ours, theirs, 1.1).target
    assert report.speedup("", ours, theirs, 1.0).target == "1.0×"


@pytest.mark.parametrize(
    ("workload", "ours", "theirs", "verdict"),
    [
        ("batch", 151, 100, "met"),
        ("batch", 149, 100, "**missed**"),
        ("prefill", 810, 800, "met"),
        ("prefill", 790, 700, "**missed**"),
        ("prefill", 810, 820, "**missed**"),
    ],
)
def test_a_rate_is_judged_against_the_fastest_peer_or_a_limit(
    tiny, workload, ours, theirs, verdict
):
    race = Race(Bench(threads=1), Path(tiny()), [])
    rates = race.rates[workload] = {"Samebit": ours, "slow": 5, "fast": theirs}
    race.seconds[workload] = {name: [1 / rate] * 3 for name, rate in rates.items()}
    figures = race.against_fastest("", {workload: 1.5}, {"prefill": (0.8, "peak", 1000)})
    row = report.section("", list(figures), race.bench).splitlines()[-1]
    assert f"against fast | {ours / theirs:.3f}×" in row
    assert row.endswith(f"| {verdict} |")


def test_bars_are_in_proportion():
    chart = report.chart("A <b> & c", {"batch": {"Samebit": 300, "other": 100}})
    _, ours, theirs = (r.get("width") for r in ElementTree.fromstring(chart).findall("{*}rect"))
    assert int(ours) == 3 * int(theirs)


@pytest.mark.slow
def test_two_checkouts_are_compared_on_every_workload_and_over_http(tiny, tmp_path):
    flags = "--model", tiny(), "--against", sys.executable, "--scale=0.05", f"--out={tmp_path}"
    printed = run_python("-m", "scripts.bench", "checkout", *flags, cwd=ROOT)
    compared = re.findall(r"(\w+), against the other \| .* 3 rounds", printed)
    assert compared == ["single", "batch", "prefill", "long", "sampled", "batch"]
    assert (tmp_path / "results.md").read_text().strip() == printed
