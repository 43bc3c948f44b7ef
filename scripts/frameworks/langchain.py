"""LangChain's VLLM class, with Samebit in vLLM's place."""

from langchain_community.llms import VLLM

from samebit import SamplingParams

PROMPTS = ["The capital of France is", "My favourite animal is"]


def check(model):
    llm = VLLM(model=model, max_new_tokens=8, temperature=0)
    direct = llm.client.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=8))
    texts = [output.outputs[0].text for output in direct]
    yield "invoke", repr(answer := llm.invoke(PROMPTS[0])), answer == texts[0] != ""
    yield "batch", f"{len(PROMPTS)} prompts", llm.batch(PROMPTS) == texts
    cut = llm.invoke(PROMPTS[0], stop=[texts[0][4:]])
    yield "invoke with a stop string", repr(cut), cut == texts[0][:4]
