from xml.etree import ElementTree

import pytest

from scripts.bench import report


def results(workload, **rates):
    """A machine whose limits are 100 tokens a second in decoding and 1,000 in prefill."""
    rounds = {name: [{"rate": r, "other_load": 0} for r in turns] for name, turns in rates.items()}
    limits = {"bytes_per_second": 1e10, "flop_per_second": 1e11}
    return {
        "model": "m",
        "rounds": 3,
        "scale": 1,
        "machine": {"cpu": "A <b> & c", "isa": "avx2", "threads": 2, **limits},
        "work": {"bytes": 1e8, "flop": 1e8},
        "speed": {workload: {"rounds": rounds}},
    }


@pytest.mark.parametrize(
    ("workload", "ours", "theirs", "verdict"),
    [
        ("batch", 151, 100, "met"),
        ("batch", 149, 100, "**missed**"),
        ("single", 91, 90, "met"),
        ("single", 89, 88, "**missed**"),
        ("prefill", 810, 800, "met"),
        ("prefill", 790, 700, "**missed**"),
        ("prefill", 810, 820, "**missed**"),
    ],
)
def test_the_median_is_judged_against_the_fastest_peer(workload, ours, theirs, verdict):
    measured = results(workload, samebit=[1, ours, 9999], openvino=[theirs] * 3, vllm=[5] * 3)
    (row,) = [line for line in report.markdown(measured).splitlines() if "fastest peer" in line]
    assert f"{ours / theirs:.2f}× OpenVINO GenAI" in row
    assert row.endswith(f"| {verdict} |")


def test_missing_rounds_and_a_busy_machine_are_disclosed():
    measured = results("long", samebit=[30] * 3, openvino=[20] * 3, transformers=[5])
    assert "Other work" not in report.markdown(measured)
    measured["speed"]["long"]["rounds"]["openvino"][1]["other_load"] = 0.5
    assert "Other work" in report.markdown(measured)
    assert "| transformers | 5.0† |" in report.markdown(measured)


def test_bars_are_in_proportion():
    chart = ElementTree.fromstring(report.chart(results("batch", samebit=[300], openvino=[100])))
    _, ours, theirs = (rect.get("width") for rect in chart.findall("{*}rect"))
    assert int(ours) == 3 * int(theirs)
