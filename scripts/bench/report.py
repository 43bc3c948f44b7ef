"""The comparison's results as Markdown tables and an SVG chart."""

import statistics
from dataclasses import dataclass
from xml.sax.saxutils import escape

from scripts.bench.peers import TITLES

# Peak memory is read after these, and transformers sets a target of its own on each.
THREE_WORKLOADS = ("single", "batch", "prefill")
OVER_FASTEST_PEER = {"single": 1.1, "batch": 1.5, "prefill": 1.4, "long": 1.2, "sampled": 1.2}
OVER_TRANSFORMERS = {"single": 3.0, "batch": 2.5, "prefill": 1.5}
BANDWIDTH_SHARE, PEAK_SHARE = 0.9, 0.8
MEMORY_LIMIT_MIB = 1.2 * 1024
NOISY_LOAD = 0.1  # cores' worth of other work during a round


@dataclass(frozen=True)
class Target:
    what: str
    wanted: str
    measured: str
    met: bool


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def target_table(targets):
    rows = [[t.what, t.wanted, t.measured, "met" if t.met else "**missed**"] for t in targets]
    return table(["figure", "target", "measured", ""], rows)


def rates(results, part):
    """{workload: {engine: median tokens a second}}"""
    return {
        workload: {
            name: statistics.median(turn["rate"] for turn in turns)
            for name, turns in race["rounds"].items()
            if turns
        }
        for workload, race in results.get(part, {}).items()
    }


def markdown(results):
    machine = results["machine"]
    parts = [
        f"{results['model']} in bfloat16 on {machine['threads']} threads of {machine['cpu']}, "
        f"{machine['isa']}.\nMemory reads at {machine['bytes_per_second'] / 1e9:.1f} GB/s, and the "
        f"multiply peak is {machine['flop_per_second'] / 1e9:,.0f} GFLOP/s.\n",
        "Workloads are in tokens a second.\n",
        _engine_table(results),
        *_notes(results),
    ]
    if large := rates(results, "large"):
        rows = [
            [TITLES[name], *(_rate_cell(results, "large", workload, name) for workload in large)]
            for name in ("samebit", "llama.cpp")
        ]
        parts.append(table(["1B shape", *large], rows))
    parts.append(target_table([*_speed_targets(results), *_other_targets(results)]))
    engines = results.get("engines", {}).items()
    rows = [[TITLES[name], e["version"], e["weights"], e["settings"]] for name, e in engines]
    return "\n".join([*parts, table(["engine", "version", "weights", "settings"], rows)])


def _engine_table(results):
    speed, answers = rates(results, "speed"), results.get("answers", {})
    columns = {
        workload: {name: _rate_cell(results, "speed", workload, name) for name in by_engine}
        for workload, by_engine in speed.items()
    }
    columns["start, s"] = {name: f"{seconds:.1f}" for name, seconds in _starts(results).items()}
    columns["peak MiB"] = {name: f"{mib:,.0f}" for name, mib in results.get("peak_mib", {}).items()}
    columns[f"answers changed, of {answers.get('asked')}"] = answers.get("changed", {})
    columns = {title: cells for title, cells in columns.items() if cells}
    rows = [
        [title, *(cells.get(name, "") for cells in columns.values())]
        for name, title in TITLES.items()
        if any(name in cells for cells in columns.values())
    ]
    return table(["engine", *columns], rows)


def _rate_cell(results, part, workload, name):
    turns = results[part][workload]["rounds"][name]
    if not turns:
        return ""
    mark = "†" if len(turns) < results["rounds"] else ""
    return _number(rates(results, part)[workload][name]) + mark


def _number(rate):
    return f"{rate:,.1f}" if rate < 200 else f"{rate:,.0f}"


def _starts(results):
    starts = results.get("start", {})
    return {name: statistics.median(seconds) for name, seconds in starts.items() if seconds}


def _notes(results):
    races = [race for part in ("speed", "large") for race in results.get(part, {}).values()]
    series = [turns for race in races for turns in race["rounds"].values() if turns]
    if not series:
        return
    spread = max(max(t["rate"] for t in turns) / min(t["rate"] for t in turns) for turns in series)
    fewer = "; † marks fewer" if any(len(turns) < results["rounds"] for turns in series) else ""
    yield (
        f"Each rate is the median of {results['rounds']} rounds{fewer}. "
        f"An engine's rounds differed by up to {spread - 1:.0%}.\n"
    )
    if noisy := sum(turn["other_load"] > NOISY_LOAD for turns in series for turn in turns):
        yield f"**Other work used over {NOISY_LOAD:.0%} of a core during {noisy} rounds.**\n"
    if results["scale"] != 1:
        yield f"**Token counts are {results['scale']} times those of the workloads.**\n"


def _speed_targets(results):
    machine, work, speed = results["machine"], results["work"], rates(results, "speed")
    for workload, by_engine in speed.items():
        ours = by_engine.pop("samebit", None)
        if ours is None or not by_engine:
            continue
        fastest = max(by_engine, key=by_engine.get)
        ratio, goal = ours / by_engine[fastest], OVER_FASTEST_PEER[workload]
        wanted, measured = f"{goal}× the fastest peer", f"{ratio:.2f}× {TITLES[fastest]}"
        met = ratio >= goal
        if workload == "single":
            share = ours * work["bytes"] / machine["bytes_per_second"]
            wanted += f", or {BANDWIDTH_SHARE:.0%} of the bandwidth limit"
            measured, met = f"{measured}; {share:.0%}", met or share >= BANDWIDTH_SHARE
        if workload == "prefill":
            share = ours * work["flop"] / machine["flop_per_second"]
            wanted += f", or ahead and {PEAK_SHARE:.0%} of the multiply peak"
            measured, met = f"{measured}; {share:.0%}", met or (ratio > 1 and share >= PEAK_SHARE)
        yield Target(workload, wanted, measured, met)
        if workload in OVER_TRANSFORMERS and "transformers" in by_engine:
            ratio, goal = ours / by_engine["transformers"], OVER_TRANSFORMERS[workload]
            yield Target(workload, f"{goal}× transformers", f"{ratio:.2f}×", ratio >= goal)
    for workload, by_engine in rates(results, "large").items():
        if len(by_engine) == 2:
            ratio = by_engine["samebit"] / by_engine["llama.cpp"]
            yield Target(f"{workload}, 1B shape", "ahead of llama.cpp", f"{ratio:.2f}×", ratio > 1)


def _other_targets(results):
    starts, peaks = _starts(results), results.get("peak_mib", {})
    if "transformers" in starts:
        ratio = starts["samebit"] / starts["transformers"]
        measured = f"{ratio:.2f}× its time"
        yield Target("start to first token", "no slower than transformers", measured, ratio <= 1)
    if "openvino" in peaks:
        ratio = peaks["samebit"] / peaks["openvino"]
        yield Target("peak memory", "below OpenVINO GenAI", f"{ratio:.2f}×", ratio < 1)
    if peaks:
        mib = peaks["samebit"]
        yield Target(
            "peak memory", "under 1.2 GiB", f"{mib / 1024:.2f} GiB", mib < MEMORY_LIMIT_MIB
        )
    if "answers" in results:
        changed = results["answers"]["changed"]["samebit"]
        yield Target("answers changed by batching", "none", str(changed), changed == 0)


def chart(results):
    """A group of bars for each workload, each group on a scale of its own."""
    machine, bar_height, left, longest = results["machine"], 18, 220, 420
    title = f"Tokens a second, {machine['threads']} threads of {machine['cpu']}"
    shapes, y = [f'<text x="16" y="26" font-weight="bold">{escape(title)}</text>'], 44
    for workload, by_engine in rates(results, "speed").items():
        shapes.append(f'<text x="16" y="{y + 13}" font-weight="bold">{workload}</text>')
        for name, rate in by_engine.items():
            width = longest * rate / max(by_engine.values())
            colour = "#0969da" if name == "samebit" else "#afb8c1"
            shapes += [
                f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{TITLES[name]}</text>',
                f'<rect x="{left}" y="{y}" width="{width:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{left + width + 6:.0f}" y="{y + 13}">{_number(rate)}</text>',
            ]
            y += bar_height + 1
        y += 14
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="710" height="{y}" viewBox="0 0 710 {y}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
