"""Figures, and the Markdown tables and the SVG chart that show them."""

import math
from dataclasses import dataclass
from statistics import fmean, median, stdev
from xml.sax.saxutils import escape

from scipy.special import stdtrit

from scripts.bench import machine


@dataclass(frozen=True)
class Figure:
    what: str
    measured: str
    target: str = ""
    met: bool = True


def paired_ratio(ours, theirs):
    """Returns how many times as fast ours is, and the ends of a 95% interval, from rounds' seconds.

    The ratio is the geometric mean of each round's own, so a slow spell that both met cancels out.
    """
    logs = [math.log(their / our) for our, their in zip(ours, theirs, strict=True)]
    count, mean = len(logs), fmean(logs)
    margin = stdtrit(count - 1, 0.975) * stdev(logs) / math.sqrt(count) if count > 1 else math.inf
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def speedup(what, ours, theirs, goal=None):
    ratio, low, high = paired_ratio(ours, theirs)
    spread = f"{low:.3f} to {high:.3f}, {len(ours)} rounds" if len(ours) > 1 else "one round"
    measured = f"{ratio:.3f}× ({spread}): {median(ours):.3g} s against {median(theirs):.3g} s"
    if goal is None:
        return Figure(what, measured)
    doubt = ", which is inside the interval" if low < goal < high else ""
    return Figure(what, measured, f"{goal}×{doubt}", ratio >= goal)


def number(rate):
    return f"{rate:,.1f}" if rate < 200 else f"{rate:,.0f}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def section(name, results, bench):
    """`results` are Figures, which go into one table, and Markdown, which comes before it."""
    parts = [f"## {name}\n", f"On {bench.threads} threads of {machine.cpu_name()}.\n"]
    if bench.scale != 1:
        parts.append(f"**Token counts are {bench.scale} times those of the workloads.**\n")
    if bench.noisy_turns:
        parts.append(f"**Other work used the same cores during {bench.noisy_turns} turns.**\n")
        bench.noisy_turns = 0
    rows = [
        [
            each.what,
            each.measured,
            each.target,
            each.target and ("met" if each.met else "**missed**"),
        ]
        for each in results
        if isinstance(each, Figure)
    ]
    texts = [each for each in results if isinstance(each, str)]
    return "\n".join([*parts, *texts, table(["figure", "measured", "target", ""], rows)])


def chart(title, rates):
    """Draws {workload: {engine: rate}} as groups of bars, each group on a scale of its own."""
    bar_height, left, longest = 18, 220, 420
    shapes, y = [f'<text x="16" y="26" font-weight="bold">{escape(title)}</text>'], 44
    for workload, by_engine in rates.items():
        shapes.append(f'<text x="16" y="{y + 13}" font-weight="bold">{workload}</text>')
        for name, rate in by_engine.items():
            width = longest * rate / max(by_engine.values())
            colour = "#0969da" if name == "Samebit" else "#afb8c1"
            shapes += [
                f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="{left}" y="{y}" width="{width:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{left + width + 6:.0f}" y="{y + 13}">{number(rate)}</text>',
            ]
            y += bar_height + 1
        y += 14
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="710" height="{y}" viewBox="0 0 710 {y}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
