"""Measure other families against their peers, and this checkout against another, taking turns.

python -m scripts.bench.models [granite] [experts] [mpnet] [modernbert] [draft] [checkout]

"checkout" takes the other one's Python from OTHER_PYTHON, and is left out without it.
"""

import contextlib
import os
import statistics
import sys
from functools import partial
from pathlib import Path

from samebit import LLM, SamplingParams
from samebit.frontend.cli.workloads import WORKLOADS
from samebit.frontend.model.hub import find_folder
from scripts.bench import gguf_files, machine, peers
from scripts.bench.compare import read_config, scaled, take_turn
from scripts.bench.engines import Engine
from scripts.bench.features import embedding_speedup, speedup
from scripts.bench.quantized import WORKLOADS as SHORT_WORKLOADS
from scripts.bench.questions import QUESTIONS, as_chat
from scripts.bench.report import THREE_WORKLOADS, Target
from scripts.bench.timing import main, take_turns
from tests.checkpoints import GRANITE, GRANITE_MOE, LARGE_SMOL, MODERNBERT, MPNET, SMOL

SCALE = float(os.environ.get("SCALE", 1))  # shrinks the token counts


def _race(entrants, folder, workloads, rounds, what, goals):
    """`entrants` are ours and then theirs, each as (driver, Python, model). Their best counts."""
    vocab_size = read_config(folder)["vocab_size"]
    with contextlib.ExitStack() as stack:
        rates = {
            stack.enter_context(Engine(name, python, str(model), machine.count_cores(), None)): []
            for name, python, model in entrants
        }
        for name, goal in goals.items():
            workload = scaled(workloads[name], SCALE)
            for engine, own in rates.items():
                own.clear()
                take_turn(engine, scaled(workload.warm_up(), 0.25), vocab_size, seed=0)
            for number in range(rounds):
                for engine in list(rates)[:: -1 if number % 2 else 1]:
                    turn = take_turn(engine, workload, vocab_size, number + 1)
                    rates[engine].append(turn["rate"])
            ours, *theirs = map(statistics.median, rates.values())
            ratio, others = ours / max(theirs), " and ".join(f"{rate:,.1f}" for rate in theirs)
            measured = f"{ratio:.2f}×: {ours:,.1f} against {others} tokens a second"
            yield Target(f"{what}, {name}", f"{goal}×", measured, ratio >= goal)


def _gguf(model, file_type):
    folder = find_folder(model, weights=True).path
    return gguf_files.file_of(folder, peers.PEERS / "models" / Path(model).name, file_type)


def _against_llama_cpp(ours, *theirs):
    python = peers.python_of("llama.cpp")
    return [("samebit", sys.executable, ours), *(("llama.cpp", python, file) for file in theirs)]


def granite(rounds):
    folder = find_folder(GRANITE, weights=True).path
    entrants = _against_llama_cpp(folder, _gguf(GRANITE, "F16"))
    goals = dict.fromkeys(THREE_WORKLOADS, 1)
    yield from _race(entrants, folder, WORKLOADS, rounds, "Granite against llama.cpp", goals)


def experts(rounds):
    """Which 16-bit type is llama.cpp's faster one depends on the CPU and the workload."""
    folder = find_folder(GRANITE_MOE, weights=True).path
    f16, bf16, q4 = (_gguf(GRANITE_MOE, each) for each in ("F16", "BF16", "Q4_K_M"))
    goals = {"single": 1.1, "batch": 1.5, "prefill": 1.5}
    for what, models in {"F16 and BF16": (folder, f16, bf16), "Q4_K_M": (q4, q4)}.items():
        entrants, title = _against_llama_cpp(*models), f"GraniteMoE against llama.cpp's {what}"
        yield from _race(entrants, folder, SHORT_WORKLOADS, rounds, title, goals)


def mpnet(rounds):
    yield embedding_speedup(MPNET, 200, rounds, goal=1.5)


def modernbert(rounds):
    """The published folder has no pipeline, so sentence-transformers saves it with one."""
    from sentence_transformers import SentenceTransformer

    folder = peers.PEERS / "models" / Path(MODERNBERT).name
    if not folder.exists():
        SentenceTransformer(MODERNBERT, device="cpu").save(str(folder), create_model_card=False)
    yield embedding_speedup(str(folder), 200, rounds, goal=1.5)


def draft(rounds):
    """Answers end where the model ends them: one that is forced on would repeat itself."""
    trials = [
        ("open questions, one at a time", [[question] for question in QUESTIONS[::13]], 48, 1.5),
        ("a batch of 32 open questions", [QUESTIONS[:32]], 12, 0.97),
    ]
    answers = {}

    def answer(llm, calls, max_tokens, seed):
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        outputs = [llm.chat(list(map(as_chat, call)), params, use_tqdm=False) for call in calls]
        answers[llm] = [out.outputs[0].token_ids for call in outputs for out in call]

    small = {"model": SMOL, "quantization": "q8_0"}
    with LLM(LARGE_SMOL) as plain, LLM(LARGE_SMOL, speculative_config=small) as drafting:
        for what, calls, max_tokens, goal in trials:
            runs = [partial(answer, llm, calls, max_tokens) for llm in (plain, drafting)]
            slow, fast = take_turns(runs, rounds)
            assert answers[plain] == answers[drafting]
            yield speedup(f"a draft model against none, on {what}", slow, fast, goal)


def checkout(rounds):
    if other := os.environ.get("OTHER_PYTHON"):
        folder = find_folder(SMOL, weights=True).path
        entrants = [("samebit", python, folder) for python in (sys.executable, other)]
        what, goals = "this checkout against the other", dict.fromkeys(WORKLOADS, 0.97)
        yield from _race(entrants, folder, WORKLOADS, rounds, what, goals)


if __name__ == "__main__":
    main(__doc__, [granite, experts, mpnet, modernbert, draft, checkout])
