"""Samebit against other engines, and against another checkout of itself."""

import contextlib
import math
import sys
import time
from dataclasses import replace
from functools import partial
from statistics import median

from samebit import LLM, SamplingParams
from samebit.frontend.cli.workloads import WORKLOADS, Workload
from samebit.frontend.model.hub import find_folder
from scripts.bench import gguf_files, machine, models
from scripts.bench.engines import TITLES, Engine, assert_alike, run_streamed, serving
from scripts.bench.models import count_weights, read_config
from scripts.bench.questions import QUESTIONS, as_chat
from scripts.bench.report import Figure, chart, number, paired_ratio, speedup, table
from tests.checkpoints import GRANITE, GRANITE_MOE, LARGE_SMOL, SMOL
from tests.engines import one

SHORT_WORKLOADS = {
    "single": Workload(1, 8, 48),
    "batch": Workload(16, 8, 32),
    "prefill": Workload(1, 512, 1),
}
THREE_WORKLOADS = {name: WORKLOADS[name] for name in SHORT_WORKLOADS}
MIB = 2**20
REPACKED_FILES = ("IQ1", "IQ2", "IQ3")


class Race:
    """Engines that take turns at workloads. The first is ours.

    An entrant is the arguments of an `Engine`, but for its threads.
    """

    def __init__(self, bench, folder, entrants):
        self.bench, self.entrants = bench, entrants
        self.vocab_size = read_config(folder)["vocab_size"]
        self.seconds, self.rates = {}, {}  # by workload, and then by engine

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.engines = [stack.enter_context(_start(self.bench, e)) for e in self.entrants]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, workloads):
        for name, workload in self.bench.chosen(workloads).items():
            runs = [partial(engine.run, workload, self.vocab_size) for engine in self.engines]
            titles = (engine.title for engine in self.engines)
            seconds = self.seconds[name] = dict(
                zip(titles, self.bench.take_turns(runs), strict=True)
            )
            self.rates[name] = {t: workload.counted_tokens / median(s) for t, s in seconds.items()}

    def table(self, heading):
        rows = []
        for engine in self.engines:
            facts = engine.describe()
            rates = (number(by_engine[engine.title]) for by_engine in self.rates.values())
            rows.append([engine.title, *rates, "{version}, {weights}, {settings}".format(**facts)])
        return table([f"{heading}, tokens a second", *self.rates, "how it ran"], rows)

    def against_fastest(self, what, goals, shares=()):
        """Yields a figure for each workload that was run.

        `shares` names the workloads that may reach a share of a limit instead of their goal. For
        each it has that share, the limit's name, and the limit in tokens a second.
        """
        for name, by_engine in self.seconds.items():
            (title, ours), *others = by_engine.items()
            if not others:
                return
            fastest, theirs = min(others, key=lambda other: median(other[1]))
            figure = speedup(f"{what}, {name}, against {fastest}", ours, theirs, goals.get(name))
            if name in shares:
                wanted, limit, most = shares[name]
                share = self.rates[name][title] / most
                is_ahead = paired_ratio(ours, theirs)[0] > 1
                figure = replace(
                    figure,
                    measured=f"{figure.measured}; {share:.0%} of the {limit}",
                    target=f"{figure.target}, or ahead and {wanted:.0%} of the {limit}",
                    met=figure.met or (is_ahead and share >= wanted),
                )
            yield figure


def _start(bench, entrant):
    driver, python, model, *title = entrant
    return Engine(driver, python, model, bench.threads, *title)


def _folder(bench, default):
    return find_folder(bench.model or default, weights=True).path


def _samebit(model):
    return "samebit", sys.executable, model


def _llama_cpp(folder, file_type):
    path = gguf_files.file_of(folder, file_type)
    return "llama.cpp", gguf_files.python(), path, f"llama.cpp, {file_type}"


def _with_peers(bench, folder):
    """Samebit and each peer, with a bfloat16 checkpoint in its own format. No weight changes."""
    makers = {
        "llama.cpp": lambda: _llama_cpp(folder, "BF16")[:3],
        "openvino": lambda: ("openvino", models.openvino_python(), models.for_openvino(folder)),
        "transformers": lambda: ("transformers", sys.executable, folder),
    }
    vllm = [("vllm", bench.vllm_python, folder)] if bench.vllm_python else []
    return [_samebit(folder), *(makers[name]() for name in bench.peers), *vllm]


def checkout(bench):
    """This checkout against another, on the five workloads and streamed HTTP."""
    folder, goal = _folder(bench, SMOL), 0.97
    entrants = [_samebit(folder), ("samebit", bench.other_python, folder, "the other")]
    with Race(bench, folder, entrants) as race:
        ours, theirs = (engine.describe()["package"] for engine in race.engines)
        yield f"Samebit is {ours}, and the other is {theirs}.\n"
        assert_alike(race.engines, bench.threads, race.vocab_size)
        race.run(WORKLOADS)
        yield race.table(bench.model or SMOL)
    yield from race.against_fastest("offline", dict.fromkeys(WORKLOADS, goal))
    if "http" in bench.workloads:
        workload = bench.scaled(WORKLOADS["batch"])
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(serving(e[1], folder, bench.threads)) for e in entrants]
            runs = [partial(run_streamed, server, workload, race.vocab_size) for server in servers]
            seconds = bench.take_turns(runs)
        yield speedup("streamed over HTTP, batch, against the other", *seconds, goal)


def peers(bench):
    """Speed and memory against llama.cpp, OpenVINO GenAI and transformers, with a chart."""
    folder = _folder(bench, SMOL)
    entrants, limits = _with_peers(bench, folder), machine.measure_limits(bench.threads)
    with Race(bench, folder, entrants) as race:
        assert_alike(race.engines, bench.threads, race.vocab_size)
        race.run(THREE_WORKLOADS)
        peaks = {engine.title: engine.peak_mib() for engine in race.engines}
        race.run({name: each for name, each in WORKLOADS.items() if name not in THREE_WORKLOADS})
        yield from (str(limits), race.table(bench.model or SMOL))
    title = f"Tokens a second, {bench.threads} threads of {machine.cpu_name()}"
    (bench.out / "performance.svg").write_text(chart(title, race.rates))
    query_widths = count_weights(folder, "q_proj.weight") / read_config(folder)["hidden_size"]
    attention = 4 * query_widths * WORKLOADS["prefill"].tokens_in / 2  # FLOP for a token
    flop = 2 * count_weights(folder, "_proj") + attention
    shares = {
        "single": (0.9, "bandwidth limit", limits.bytes / (2 * count_weights(folder, ""))),
        "prefill": (0.8, "multiply peak", limits.flop / flop),
    }
    goals = {"single": 1.1, "batch": 1.5, "prefill": 1.4, "long": 1.2, "sampled": 1.2}
    yield from race.against_fastest("bfloat16", goals, shares)
    for name, goal in {"single": 3, "batch": 2.5, "prefill": 1.5}.items():
        if "transformers" in (seconds := race.seconds.get(name, ())):
            pair = seconds["Samebit"], seconds["transformers"]
            yield speedup(f"bfloat16, {name}, against transformers", *pair, goal)
    bound = min(1.2 * 1024, peaks.get(TITLES["openvino"], math.inf))
    yield _memory("peak MiB", peaks, "OpenVINO's, and 1.2 GiB", bound)


def _memory(what, peaks, reason, bound):
    measured = "; ".join(f"{title}: {mib:,.0f}" for title, mib in peaks.items())
    return Figure(what, measured, f"below {reason}: {bound:,.0f}", peaks["Samebit"] < bound)


def _time_starts(bench, entrants):
    """The warm-up brings each engine's files into the page cache."""

    def first_token(entrant, seed):
        began = time.perf_counter()
        with _start(bench, entrant):
            return time.perf_counter() - began

    return bench.take_turns([partial(first_token, entrant) for entrant in entrants])


def start(bench):
    """The time from starting Python to the first token, against the peers'."""
    entrants = _with_peers(bench, _folder(bench, SMOL))
    ours, *others = _time_starts(bench, entrants)
    yield Figure("first token", f"{median(ours):.2f} s")
    for (driver, *_), theirs in zip(entrants[1:], others, strict=True):
        goal = 1 if driver == "transformers" else None
        yield speedup(f"first token, against {TITLES[driver]}", ours, theirs, goal)


def answers(bench):
    """How many answers change when they are batched. Nothing is timed."""
    from transformers import AutoTokenizer

    folder, chats = _folder(bench, SMOL), [as_chat(question) for question in QUESTIONS[:24]]
    tokenizer, length = AutoTokenizer.from_pretrained(folder), math.ceil(64 * bench.scale)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    def answer(tokens):
        """What follows the end of an answer is no part of it."""
        return tokens[: [*tokens, tokenizer.eos_token_id].index(tokenizer.eos_token_id)]

    for entrant in _with_peers(bench, folder):
        with _start(bench, entrant) as engine:
            alone = [engine.generate([prompt], length)[0][0] for prompt in prompts]
            together, _ = engine.generate(prompts, length)
        changed = sum(answer(a) != answer(b) for a, b in zip(alone, together, strict=True))
        target = "none" if engine.driver == "samebit" else ""
        yield Figure(f"{engine.title}, answers changed", f"{changed} of 24", target, not changed)


def _against_llama_cpp(bench, what, folder, ours, file_types, workloads, goals):
    entrants = [_samebit(ours), *(_llama_cpp(folder, file_type) for file_type in file_types)]
    with Race(bench, folder, entrants) as race:
        race.run({name: workloads[name] for name in goals})
        yield race.table(what)
    yield from race.against_fastest(what, goals)


def large(bench):
    """The shape of Llama 3.2 1B against llama.cpp. A round takes minutes."""
    folder, goals = models.large_model(), {"single": 1, "batch": 1}
    return _against_llama_cpp(bench, "1B shape", folder, folder, ["BF16"], WORKLOADS, goals)


def granite(bench):
    """granite-4.0-350m against llama.cpp."""
    folder, goals = _folder(bench, GRANITE), dict.fromkeys(THREE_WORKLOADS, 1)
    return _against_llama_cpp(bench, "Granite", folder, folder, ["F16"], WORKLOADS, goals)


def experts(bench):
    """A Granite with experts against llama.cpp, in 16 bits and at Q4_K_M."""
    folder, goals = _folder(bench, GRANITE_MOE), {"single": 1.1, "batch": 1.5, "prefill": 1.5}
    # Which 16-bit type is llama.cpp's faster one depends on the CPU and the workload.
    for what, ours, theirs in (
        ("16 bits", folder, ["F16", "BF16"]),
        ("Q4_K_M", gguf_files.file_of(folder, "Q4_K_M"), ["Q4_K_M"]),
    ):
        yield from _against_llama_cpp(bench, what, folder, ours, theirs, SHORT_WORKLOADS, goals)


def hybrid(bench):
    """The shape of Granite-4.0-H-1B, with its Mamba layers, against llama.cpp on the same files."""
    folder, goals = models.hybrid_model(), dict.fromkeys(SHORT_WORKLOADS, 1)
    for kind in bench.types:
        path = gguf_files.file_of(folder, kind)
        yield from _against_llama_cpp(bench, kind, folder, path, [kind], SHORT_WORKLOADS, goals)


def quantized(bench):
    """SmolLM2-1.7B against llama.cpp on the same GGUF files: speed, memory and start."""
    folder = _folder(bench, LARGE_SMOL)
    rivals = {file_type: _llama_cpp(folder, file_type) for file_type in bench.types}
    limits, config = machine.measure_limits(bench.threads), read_config(folder)
    yield str(limits)
    in_layers, hidden_size = 2 * count_weights(folder, "_proj"), config["hidden_size"]
    with_logits = in_layers + 2 * config["vocab_size"] * hidden_size  # operations for a token
    longest = max(w.requests * (w.tokens_in + w.tokens_out) for w in SHORT_WORKLOADS.values())
    kv_mib = 4 * count_weights(folder, "k_proj.weight") / hidden_size * longest / MIB
    for what, rival in rivals.items():
        entrants, size = [_samebit(rival[2]), rival], rival[2].stat().st_size
        with Race(bench, folder, entrants) as race:
            race.run(SHORT_WORKLOADS)
            yield race.table(what)
            peaks = {engine.title: engine.peak_mib() for engine in race.engines}
            ratio = race.engines[0].describe()["weight_bytes"] / size
        shares = {  # a step reads the whole file, as the output matrix is the embedding table
            "single": (0.88, "bandwidth limit", limits.bytes / size),
            "batch": (0.3, "integer peak", limits.integer_ops / with_logits),
            "prefill": (0.45, "integer peak", limits.integer_ops / in_layers),
        }
        goals, most, held = {"single": 1.3, "batch": 2.5, "prefill": 2}, 1.15, size
        if what == "F16":
            goals, shares = {}, {}
        elif what.startswith(REPACKED_FILES):
            goals, shares, most, held = dict.fromkeys(goals, 1), {}, 1.4, ratio * size
        yield from race.against_fastest(what, goals, shares)
        bound = min(peaks[rival[3]], held / MIB + kv_mib + 400)
        yield _memory(f"{what}, peak MiB", peaks, "llama.cpp's, and the weights + KV + 400", bound)
        measured = f"{ratio:.2f}× the file"
        yield Figure(f"{what}, weights in memory", measured, f"{most}×", ratio <= most)
        ours, theirs = map(median, _time_starts(bench, entrants))
        measured, met = f"{ours:.1f} s against {theirs:.1f} s", ours <= max(2.5, theirs + 1)
        yield Figure(f"{what}, first token", measured, "2.5 s, or llama.cpp's + 1 s", met)


def divergence(bench):
    """Those files' KL divergence from bfloat16, here and in llama.cpp. Nothing is timed."""
    from transformers import AutoTokenizer

    def our_logits(model):
        with LLM(model, device="cpu") as llm:
            params = SamplingParams(max_tokens=1, return_prompt_logits=True)
            return one(llm, ids, params).prompt_logits.numpy()

    folder, chat = _folder(bench, LARGE_SMOL), as_chat(" ".join(QUESTIONS * 2))
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=False)
    ids = ids[: math.ceil(384 * bench.scale)]
    reference = our_logits(folder)
    for file_type in (each for each in bench.types if each != "F16"):
        path = gguf_files.file_of(folder, file_type)
        both = our_logits(path), gguf_files.logits(path, ids)
        ours, theirs = (gguf_files.mean_kl(reference, logits) for logits in both)
        measured = f"{ours:.4f} against {theirs:.4f}"
        most = 1.1 if file_type.startswith(REPACKED_FILES) else 1.05
        yield Figure(f"{file_type}, KL", measured, f"{most}× llama.cpp's", ours <= most * theirs)


BENCHMARKS = checkout, peers, start, answers, large, granite, experts, hybrid, quantized, divergence
