"""Shows that greedy answers keep every bit from run to run, under load and alone.

Sends 198 different chat questions at once through AsyncLLM, twice in each process mode, then each
one alone. Then sends one question 100 times among requests at other temperatures. Only the first
two runs, the baseline, make no drafts. Exits with 1 if any token, text or logprob differs.
"""

import argparse
import asyncio
import itertools
import os
import random
import sys
import time

from samebit import AsyncLLM, ChatPrompt, RequestOutputKind, SamplingParams

TOPICS = (
    "ocean tides", "compound interest", "vaccines", "the printing press", "black holes",
    "sourdough bread", "binary search", "the water cycle", "jazz harmony", "plate tectonics",
    "public-key encryption", "the Roman aqueducts", "photosynthesis", "inflation",
    "bird migration", "chess openings", "electric motors", "antibiotic resistance",
)  # fmt: skip
FORMS = (
    "Explain {}.",
    "What do people most often get wrong about {}?",
    "Write a short poem about {}.",
    "List three facts about {}, and say which is the most surprising.",
    "How would you describe {} to a child of six?",
    "Write a quiz question about {} with four options, then give the answer.",
    "Which experiment or example best illustrates {}? Think step by step.",
    "I have an exam on {} tomorrow and only one hour to study. What should I learn first, and why?",
    "Réponds en français : que faut-il savoir sur « {} » ?",
    "Two friends disagree about whether {} matters in daily life. One says that only specialists "
    "need care, and the other that everyone should. Write their conversation.",
    "You are editing an encyclopedia. The entry on {} is too long, repeats itself and buries its "
    "main point. Write a new opening paragraph that a busy reader could take in within a minute, "
    "and then name two things that the rest of the entry should cover.",
)


def make_questions(count):
    questions = [form.format(topic) for form, topic in itertools.product(FORMS, TOPICS)]
    return random.Random(0).sample(questions, count)


async def ask(engine, question, max_tokens, temperature=0.0):
    params = SamplingParams(
        temperature=temperature,
        logprobs=0,
        max_tokens=max_tokens,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    prompt = ChatPrompt([{"role": "user", "content": question}])
    [output] = [output async for output in engine.generate(prompt, params)]
    return output.outputs[0]  # compares by tokens, text, every logprob and their sum


class Report:
    def __init__(self):
        self.first = None
        self.faults = 0
        print(f"{'run':<32}{'answers':>8}{'tokens':>8}{'steps':>8}{'seconds':>9}{'differ':>8}")

    async def add(self, name, engine, work, *, batched=True, expected=None):
        before, start = await engine.stats(), time.perf_counter()
        answers = await work
        seconds, after = time.perf_counter() - start, await engine.stats()
        steps = after.steps - before.steps
        drafted = after.draft_tokens_accepted - before.draft_tokens_accepted
        self.first = self.first or answers
        differ = sum(a != b for a, b in zip(answers, expected or self.first, strict=True))
        tokens = sum(len(answer.token_ids) for answer in answers)
        print(
            f"{name:<32}{len(answers):>8}{tokens:>8}{steps:>8}{seconds:>9.1f}{differ:>8}",
            flush=True,
        )
        self.faults += differ
        if (steps + drafted < tokens) != batched:  # alone, only a draft can save a step
            print("  its steps show that this run was not scheduled as its name says")
            self.faults += 1


async def at_once(engine, questions, max_tokens):
    return await asyncio.gather(*(ask(engine, question, max_tokens) for question in questions))


async def each_alone(engine, questions, max_tokens):
    answers = []
    for question in questions:
        await engine.reset_prefix_cache()
        answers.append(await ask(engine, question, max_tokens))
    return answers


async def repeated_among_others(engine, questions, repeats, max_tokens):
    await engine.reset_prefix_cache()
    others = zip(itertools.cycle(questions), itertools.cycle((0.3, 0.7, 1.0, 1.5)))
    requests = []
    for question, temperature in itertools.islice(others, repeats):
        requests += [
            ask(engine, questions[0], max_tokens),
            ask(engine, question, max_tokens, temperature),
        ]
    return (await asyncio.gather(*requests))[::2]


async def main(args):
    questions, report = make_questions(args.questions), Report()
    for mode, name, drafts in (("0", "one process", False), ("1", "multiprocess", None)):
        os.environ["ENGINE_MULTIPROCESSING"] = mode
        options = dict(num_threads=args.num_threads, speculative_config=drafts)
        async with AsyncLLM(args.model, **options) as engine:
            for run in (1, 2):
                await report.add(
                    f"{name}, at once, run {run}",
                    engine,
                    at_once(engine, questions, args.max_tokens),
                )
            if mode == "1":
                work = each_alone(engine, questions, args.max_tokens)
                await report.add("each alone", engine, work, batched=False)
                work = repeated_among_others(engine, questions, args.repeats, args.max_tokens)
                await report.add(
                    "one question, mixed company",
                    engine,
                    work,
                    expected=report.first[:1] * args.repeats,
                )
    print("FAILED" if report.faults else "No bit differs.")
    return 1 if report.faults else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=len(TOPICS) * len(FORMS))
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--num-threads", type=int)
    sys.exit(asyncio.run(main(parser.parse_args())))
