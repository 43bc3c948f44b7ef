"""Requests of every kind for a tiny checkpoint, and their results in a form that compares bits."""

import asyncio
import random
from dataclasses import replace

from samebit import PoolingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

_WORDS = ["the", "rain", "in", "Spain", "stays", "on", "a", "plain", "né", "€", "🙂", "and", "then"]
NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def _kinds(length, seed):
    """Each runs for `length` tokens, unless it is of a kind that stops."""
    long = dict(max_tokens=length, ignore_eos=True, seed=seed)
    words = StructuredOutputsParams(regex=rf"([a-z]{{2,5}} ){{{max(1, length // 3)}}}")
    return {
        "greedy": SamplingParams(temperature=0, logprobs=2, **long),
        "sampled": SamplingParams(n=2, top_p=0.9, top_k=50, logprobs=0, **long),
        "penalised": SamplingParams(frequency_penalty=0.3, repetition_penalty=1.2, **long),
        "prompt logprobs": SamplingParams(prompt_logprobs=1, **long),
        "arrays": SamplingParams(
            return_logits=True, return_prompt_logits=True, return_hidden_states=True, **long
        ),
        "stop string": SamplingParams(stop=["ee", "ta"], min_tokens=length // 2, **long),
        "grammar": SamplingParams(structured_outputs=words, logprobs=1, **long),
        # Two tokens repeat themselves often, so that drafts are made and accepted.
        "repetitive": SamplingParams(allowed_token_ids=[70, 71], logit_bias={70: 9}, **long),
        "scoring": SamplingParams(max_tokens=0, prompt_logprobs=0, seed=seed),
        "embedding": PoolingParams(task="embed"),
        "token states": PoolingParams(task="token_embed"),
    }


KINDS = tuple(_kinds(1, 0))


def mixed_requests(count, *, seed=0, length=24, words=30):
    """(prompt, params) pairs that go through KINDS in turn. Half of the prompts share a prefix."""
    rng = random.Random(seed)
    prefix = " ".join(rng.choices(_WORDS, k=words // 2))
    requests = []
    for index in range(count):
        text = " ".join(rng.choices(_WORDS, k=rng.randint(1, words)))
        params = _kinds(length, rng.getrandbits(32))[KINDS[index % len(KINDS)]]
        requests.append((f"{prefix} {text}" if rng.random() < 0.5 else text, params))
    return requests


def _bytes(tensor):
    return b"" if tensor is None else tensor.numpy().tobytes()


def _scores(positions):
    return [
        entry and [(id_, p.logprob.hex(), p.rank, p.decoded_token) for id_, p in entry.items()]
        for entry in positions or ()
    ]


class Result(dict):
    """All that a request delivered, joined piece by piece, so a repeat or a gap would show."""

    finished = False

    def add(self, output):
        self.finished = output.finished
        self["fingerprint"] = output.fingerprint
        if not isinstance(output.outputs, list):
            self._extend("pooled", output.outputs.array.tobytes())
            return self
        self._extend("prompt logprobs", _scores(output.prompt_logprobs))
        self._extend("prompt logits", _bytes(output.prompt_logits))
        self._extend("prompt states", _bytes(output.prompt_hidden_states))
        for choice in output.outputs:
            self._extend((choice.index, "text"), choice.text)
            self._extend((choice.index, "ids"), list(choice.token_ids))
            self._extend((choice.index, "logprobs"), _scores(choice.logprobs))
            self._extend((choice.index, "logits"), _bytes(choice.logits))
            self._extend((choice.index, "states"), _bytes(choice.hidden_states))
            if choice.finish_reason is not None:
                end = choice.finish_reason, choice.stop_reason, choice.cumulative_logprob
                self[choice.index, "end"] = end
        return self

    @property
    def is_midway(self):
        return not self.finished and bool(self.get((0, "ids")))

    def _extend(self, key, piece):
        if piece and key in self:
            self[key] += piece
        elif piece:
            self[key] = piece


async def stream(engine, prompt, params, result):
    """Run one request on an AsyncLLM, and add each piece to `result` as it comes."""
    if isinstance(params, PoolingParams):
        outputs = engine.encode(prompt, params)
    else:
        outputs = engine.generate(prompt, replace(params, output_kind=RequestOutputKind.DELTA))
    async for output in outputs:
        result.add(output)
    return result


def start_all(engine, requests):
    """The results, which fill up as the requests run, and a future of their end."""
    results = [Result() for _ in requests]
    runs = (stream(engine, *request, r) for request, r in zip(requests, results, strict=True))
    return results, asyncio.gather(*runs)


def run_offline(llm, requests):
    """The same results from an LLM, which streams nothing."""
    results = {}
    for kind in (SamplingParams, PoolingParams):
        indices = [i for i, (_, params) in enumerate(requests) if isinstance(params, kind)]
        if indices:
            prompts, params = zip(*(requests[i] for i in indices), strict=True)
            call = llm.generate if kind is SamplingParams else llm.encode
            outputs = call(list(prompts), list(params), use_tqdm=False)
            results |= {i: Result().add(out) for i, out in zip(indices, outputs, strict=True)}
    return [results[index] for index in range(len(requests))]
