"""The example and the report, run as their readers would run them."""

import re
from statistics import fmean

import pytest

from scripts.reproducibility import make_questions
from tests.programs import ROOT, run_python


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_policy_learns_and_its_logprobs_are_the_samplers():
    printed = run_python(ROOT / "examples/reinforcement_learning.py")
    steps = re.findall(r"reward (\S+), logprobs differ by (\S+)", printed)
    rewards, differences = ([*map(float, column)] for column in zip(*steps, strict=True))
    assert differences == [0.0] * 16
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.3


def test_a_small_reproducibility_report_finds_no_difference(tiny):
    sizes = "--questions", "6", "--repeats", "5", "--max-tokens", "10"
    printed = run_python(ROOT / "scripts/reproducibility.py", "--model", tiny(), *sizes)
    *rows, verdict = printed.splitlines()[1:]
    assert [(row.split()[-5], row.split()[-1]) for row in rows] == [("6", "0")] * 5 + [("5", "0")]
    assert verdict == "No bit differs."


def test_the_full_report_has_198_different_questions():
    assert len(set(make_questions(198))) == 198
