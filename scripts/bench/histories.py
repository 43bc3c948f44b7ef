"""How the frontend's CPU time grows with a request's history, its tools, and a reply's calls."""

import asyncio
import gc
import time
from functools import partial
from statistics import median

from samebit import AsyncLLM, CompletionOutput
from samebit.frontend.protocols.heap import short_collections
from samebit.frontend.protocols.service import Service
from scripts.bench.fake_replica import faking
from scripts.bench.report import Figure
from tests.checkpoints import SMOL
from tests.frontend.chat.templates import FAMILIES
from tests.frontend.protocols.scripted import CORK, QUESTION, RESPONSES_TOOLS
from tests.frontend.protocols.services import prepared

ITEMS, GOAL = 3000, 13


def _requests(count):
    """Returns, by name, a path and a body that has `count` of something."""
    ids, weather = [str(i) for i in range(count)], {"name": "weather", "arguments": CORK}
    thoughts = [{"type": "reasoning", "content": "Let me see. " * 8}] * count
    calls = [{"type": "function_call", "call_id": i, **weather} for i in ids]
    outputs = [{"type": "function_call_output", "call_id": i, "output": "wet"} for i in ids]
    turns = [item for turn in zip(calls, outputs, strict=True) for item in turn]
    members = [{"type": "function", "name": f"tool{i}"} for i in ids]
    uses = [{"type": "tool_use", "id": i, "name": "weather", "input": {}} for i in ids]
    results = [{"type": "tool_result", "tool_use_id": i, "content": "wet"} for i in ids]
    blocks = [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    chat = [{"role": "assistant", "tool_calls": [{"id": i, "function": weather} for i in ids]}]
    chat += [{"role": "tool", "tool_call_id": i, "content": "wet"} for i in ids]
    return {
        "reasoning items in a row": ("/v1/responses", {"input": [QUESTION, *thoughts, QUESTION]}),
        "turns with a call": ("/v1/responses", {"input": [QUESTION, *turns]}),
        "tools in a namespace": (
            "/v1/responses",
            {"input": "?", "tools": [{"type": "namespace", "name": "all", "tools": members}]},
        ),
        "tool_use blocks": ("/v1/messages", {"messages": [QUESTION, *blocks], "max_tokens": 1}),
        "parallel calls": ("/v1/chat/completions", {"messages": [QUESTION, *chat]}),
    }


def _cpu_seconds(work):
    gc.collect()  # so that no run pays for an earlier one's garbage
    began = time.process_time()
    asyncio.run(work)
    return time.process_time() - began


def _prepare(service, path, body):
    """The prompt is cut, so that one of any length is read and written to its end."""
    return prepared(service, path, body | {"truncate_prompt_tokens": 64})


def _reading_cost(service, path, body, seed):
    return _cpu_seconds(_prepare(service, path, body))


def _writing_cost(service, count, seed):
    """The CPU seconds to turn an output of `count` calls into a response."""
    body = {"input": "?", "tools": RESPONSES_TOOLS, "max_output_tokens": 1}
    generation = asyncio.run(_prepare(service, "/v1/responses", body))
    (output,) = asyncio.run(generation.run())
    text = f'<tool_call>\n{{"name": "weather", "arguments": {CORK}}}\n</tool_call>\n' * count
    token_ids = asyncio.run(service.engine.tokenize(text))
    output.outputs = [CompletionOutput(0, text, token_ids, finish_reason="stop")]

    async def write():
        assert len((await generation.render([output])).output) == count

    return _cpu_seconds(write())


def histories(bench):
    """The frontend's CPU time for ten times the history items, tools and calls."""
    small, large = (round(ITEMS * bench.scale) * times for times in (1, 10))

    def figure(what, runs):
        few, many = (median(each) for each in bench.take_turns(runs))
        measured = f"{many / few:.1f} times the CPU time: {many:.2f} s"
        what = f"{large:,} {what}, against {small:,}"
        return Figure(what, measured, f"at most {GOAL}", many / few <= GOAL)

    with faking(), AsyncLLM(SMOL, max_prompt_chars=2**26) as engine, short_collections():
        template = FAMILIES["hermes"].template
        service = Service(engine=engine, model_names=(SMOL,), chat_template=template)
        sizes = _requests(small), _requests(large)
        for name in sizes[0]:
            yield figure(name, [partial(_reading_cost, service, *size[name]) for size in sizes])
        runs = [partial(_writing_cost, service, count) for count in (small, large)]
        yield figure("calls in a reply", runs)


BENCHMARKS = (histories,)
