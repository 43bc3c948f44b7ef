"""Measure other families against their peers, and this checkout against another, taking turns.

python -m scripts.bench.models [granite] [mpnet] [modernbert] [draft] [checkout]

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
from scripts.bench.questions import QUESTIONS, as_chat
from scripts.bench.report import THREE_WORKLOADS, Target
from scripts.bench.timing import main, take_turns
from tests.checkpoints import GRANITE, LARGE_SMOL, MODERNBERT, MPNET, SMOL

SCALE = float(os.environ.get("SCALE", 1))  # shrinks the token counts


def _race(entrants, folder, workloads, rounds, what, goal):
    """`entrants` are ours and theirs, each as (driver, Python, model)."""
    vocab_size = read_config(folder)["vocab_size"]
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(name, python, str(model), machine.count_cores(), None))
            for name, python, model in entrants
        ]
        for name in workloads:
            workload, rates = scaled(WORKLOADS[name], SCALE), ([], [])
            for engine in engines:
                take_turn(engine, scaled(workload.warm_up(), 0.25), vocab_size, seed=0)
            for number in range(rounds):
                for engine, own in list(zip(engines, rates, strict=True))[
                    :: -1 if number % 2 else 1
                ]:
                    own.append(take_turn(engine, workload, vocab_size, number + 1)["rate"])
            ours, theirs = map(statistics.median, rates)
            measured = f"{ours / theirs:.2f}×: {ours:,.1f} against {theirs:,.1f} tokens a second"
            yield Target(f"{what}, {name}", f"{goal}×", measured, ours / theirs >= goal)


def granite(rounds):
    folder = find_folder(GRANITE, weights=True).path
    file = gguf_files.file_of(folder, peers.PEERS / "models" / Path(GRANITE).name, "F16")
    entrants = [
        ("samebit", sys.executable, folder),
        ("llama.cpp", peers.python_of("llama.cpp"), file),
    ]
    yield from _race(entrants, folder, THREE_WORKLOADS, rounds, "Granite against llama.cpp", 1)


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
        yield from _race(
            entrants, folder, WORKLOADS, rounds, "this checkout against the other", 0.97
        )


if __name__ == "__main__":
    main(__doc__, [granite, mpnet, modernbert, draft, checkout])
