"""Measure Samebit and its peers in one run, taking turns. Linux only.

    python -m scripts.bench.compare --prepare    install the peers and convert the models
    python -m scripts.bench.compare              all parts; only "answers" may share the machine

docs/performance.md has the method.
"""

import argparse
import contextlib
import json
import math
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from samebit.frontend.cli.workloads import WORKLOADS, Workload
from samebit.frontend.model.hub import find_folder
from scripts.bench import machine, peers, report
from scripts.bench.engines import Engine
from scripts.bench.questions import QUESTIONS, as_chat
from tests.checkpoints import SMOL

PARTS = ("speed", "start", "large", "answers")
DEFAULT_PEERS = ("llama.cpp", "openvino", "transformers")


class Comparison:
    def __init__(self, args):
        self.args = args
        self.path = args.out / "results.json"
        self.results = json.loads(self.path.read_text()) if args.update else {}
        self.folder = find_folder(args.model, weights=True).path
        self.names = ["samebit", *args.peers, *(["vllm"] if args.vllm_python else [])]
        # Without bfloat16 instructions, float32 is the peers' fastest unquantised arithmetic.
        self.peer_dtype = "bfloat16" if machine.has_bfloat16() else "float32"

    def prepare(self):
        for name in self.names:
            peers.model_for(name, self.folder)
        if "large" in self.args.parts and "llama.cpp" in self.names:
            peers.model_for("llama.cpp", peers.large_model())

    def run(self):
        for key in ("model", "threads", "rounds", "scale"):
            if self.results.setdefault(key, getattr(self.args, key)) != getattr(self.args, key):
                sys.exit(f"{self.path} was measured with --{key} {self.results[key]}")
        if "speed" in self.args.parts or "machine" not in self.results:
            self.save(machine=machine.measure(self.args.threads), work=work_of(self.folder))
        if "speed" in self.args.parts:
            with self.running(self.names, self.folder) as engines:
                facts = {engine.name: engine.describe() for engine in engines}
                self.save(engines=self.results.get("engines", {}) | facts)
                self.race_all(engines)
        if "start" in self.args.parts:
            self.time_starts()
        if "large" in self.args.parts and "llama.cpp" in self.names:
            with self.running(["samebit", "llama.cpp"], peers.large_model()) as engines:
                vocab_size = peers.LARGE_CONFIG["vocab_size"]
                for name in (name for name in ("single", "batch") if name in self.args.workloads):
                    self.race(engines, "large", name, vocab_size, self.args.large_rounds)
        if "answers" in self.args.parts:
            self.count_changed_answers()

    def start(self, name, folder):
        python = self.args.vllm_python if name == "vllm" else peers.python_of(name)
        return Engine(
            name, python, peers.model_for(name, folder), self.args.threads, self.peer_dtype
        )

    @contextlib.contextmanager
    def running(self, names, folder):
        with contextlib.ExitStack() as stack:
            engines = [stack.enter_context(self.start(name, folder)) for name in names]
            self.assert_alike(engines, read_config(folder)["vocab_size"])
            yield engines

    def assert_alike(self, engines, vocab_size):
        """Equal threads and dtype, and next tokens that only the same weights would give."""
        prompts = Workload(16, 12, 1).prompts(vocab_size, seed=0)
        ours = None
        for engine in engines:
            tokens, _ = engine.generate(prompts, 1)
            ours, facts = ours or tokens, engine.describe()
            agreed = sum(mine == theirs for mine, theirs in zip(ours, tokens, strict=True))
            if agreed < 12:  # rounding may tip a near tie
                raise RuntimeError(
                    f"{engine.name} agrees with Samebit on only {agreed} of 16 tokens"
                )
            if facts["weights"] not in ("bfloat16", self.peer_dtype):
                raise RuntimeError(f"{engine.name} has {facts['weights']} weights, not bfloat16")
            if facts["threads"] != self.args.threads:
                raise RuntimeError(f"{engine.name} uses {facts['threads']} threads")
            engine.wait_until_idle()

    def race_all(self, engines):
        vocab_size = read_config(self.folder)["vocab_size"]
        names = [name for name in WORKLOADS if name in self.args.workloads]
        for count, name in enumerate(names, 1):
            self.race(engines, "speed", name, vocab_size, self.args.rounds)
            if tuple(names[:count]) == report.THREE_WORKLOADS:
                self.save(peak_mib={engine.name: engine.peak_mib() for engine in engines})

    def race(self, engines, part, name, vocab_size, num_rounds):
        workload = scaled(WORKLOADS[name], self.args.scale)
        for engine in engines:
            take_turn(engine, workload.warm_up(), vocab_size, seed=0)
        rounds = {engine.name: [] for engine in engines}
        self.results.setdefault(part, {})[name] = {"workload": asdict(workload), "rounds": rounds}
        for number in range(num_rounds):
            first = number % len(engines)  # so that no engine always follows the same one
            for engine in engines[first:] + engines[:first]:
                turn = take_turn(engine, workload, vocab_size, seed=number + 1)
                rounds[engine.name].append(turn)
                log(f"{part} {name} {engine.name}: {turn['rate']:,.1f} tokens/s")
                self.save()
            if not self.args.all_rounds and name not in report.THREE_WORKLOADS:
                engines = contenders(engines, rounds)

    def time_starts(self):
        """The first start of each, which is not counted, brings its files into the page cache."""
        seconds = self.results["start"] = {name: [] for name in self.names}
        for number in range(self.args.rounds + 1):
            for name in self.names:
                with self.start(name, self.folder) as engine:
                    if number:
                        seconds[name].append(engine.seconds_to_first_token)
                log(f"start {name}: {engine.seconds_to_first_token:.2f} s")
            self.save()

    def count_changed_answers(self):
        from transformers import AutoTokenizer

        prompts = AutoTokenizer.from_pretrained(self.folder).apply_chat_template(
            [as_chat(question) for question in QUESTIONS[:24]],
            add_generation_prompt=True,
            return_dict=False,
        )
        length = math.ceil(64 * self.args.scale)
        changed = {}
        for name in self.names:
            with self.start(name, self.folder) as engine:
                alone = [engine.generate([prompt], length)[0][0] for prompt in prompts]
                together, _ = engine.generate(prompts, length)
            # What follows the end of an answer is no part of it.
            end = read_config(self.folder)["eos_token_id"]
            pairs = zip(alone, together, strict=True)
            changed[name] = sum(until(end, one) != until(end, other) for one, other in pairs)
            log(f"answers {name}: {changed[name]} of {len(prompts)} changed")
            self.save(answers={"asked": len(prompts), "changed": changed})

    def save(self, **news):
        self.results |= news
        self.args.out.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.results, indent=1))


def take_turn(engine, workload, vocab_size, seed):
    """Time one round, and note how many cores' worth of other work went on meanwhile."""
    asks_logprobs = engine.name == "samebit" and workload.logprobs is not None
    options = {"logprobs": workload.logprobs} if asks_logprobs else {}
    prompts = workload.prompts(vocab_size, seed)
    start, others = time.perf_counter(), machine.busy_seconds() - engine.cpu_seconds()
    _, seconds = engine.generate(
        prompts, workload.tokens_out, workload.temperature, workload.top_p, **options
    )
    others = machine.busy_seconds() - engine.cpu_seconds() - others
    other_load = max(0.0, others) / (time.perf_counter() - start)
    engine.wait_until_idle()
    return {"rate": workload.counted_tokens / seconds, "other_load": round(other_load, 3)}


def contenders(engines, rounds):
    """A peer at under half the best peer's rate sets no target, so it needs no further rounds."""
    best = {name: max(turn["rate"] for turn in turns) for name, turns in rounds.items()}
    bar = max((rate for name, rate in best.items() if name != "samebit"), default=0) / 2
    return [engine for engine in engines if engine.name == "samebit" or best[engine.name] >= bar]


def scaled(workload, scale):
    tokens_out = max(2, math.ceil(workload.tokens_out * scale)) if workload.tokens_out > 1 else 1
    return replace(workload, tokens_in=math.ceil(workload.tokens_in * scale), tokens_out=tokens_out)


def until(end, tokens):
    ends = end if isinstance(end, list) else [end]
    return tokens[: next((i for i, token in enumerate(tokens) if token in ends), None)]


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def work_of(folder):
    """What the hardware must do for a token: bytes read in decoding, and FLOP in prefill."""
    config = read_config(folder)
    shapes = peers.tensor_shapes(config)
    in_layers = sum(math.prod(shape) for name, shape in shapes.items() if "_proj" in name)
    query_width = shapes["model.layers.0.self_attn.q_proj.weight"][0]
    mean_context = WORKLOADS["prefill"].tokens_in / 2
    attention = 4 * query_width * mean_context * config["num_hidden_layers"]
    return {"bytes": 2 * sum(map(math.prod, shapes.values())), "flop": 2 * in_layers + attention}


def log(line):
    print(line, file=sys.stderr, flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=SMOL, help="a bfloat16 Llama: a hub name or a folder")
    add("--peers", nargs="*", choices=DEFAULT_PEERS, default=DEFAULT_PEERS)
    add("--vllm-python", metavar="PYTHON", help="also measure the vLLM that this Python has")
    add(
        "--parts",
        nargs="*",
        choices=PARTS,
        default=PARTS,
        help="with --update and none, only the report is made",
    )
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--rounds", type=int, default=3)
    add("--large-rounds", type=int, default=1, help="on the 1B shape, at 2 minutes each on 2 cores")
    add("--all-rounds", action="store_true", help="even for a peer at under half the best's rate")
    add("--threads", type=int, default=machine.count_cores())
    add("--scale", type=float, default=1.0, help="shrink the token counts, to try the script")
    add("--out", type=Path, default=Path("build/bench"), help="for the JSON, tables and chart")
    add("--update", action="store_true", help="keep the other parts' results that are in --out")
    add("--prepare", action="store_true", help="install and convert, and measure nothing")
    return parser.parse_args()


def main():
    args = parse_arguments()
    comparison = Comparison(args)
    comparison.prepare()
    if args.prepare:
        return
    psutil.Process().cpu_affinity(machine.choose_cpus(args.threads))  # engines inherit it
    comparison.run()
    tables = report.markdown(comparison.results)
    (args.out / "results.md").write_text(tables)
    (args.out / "performance.svg").write_text(report.chart(comparison.results))
    print(tables)


if __name__ == "__main__":
    main()
