"""Reinforcement learning in which the trainer and the sampler agree to the last bit.

SmolLM2-135M learns to answer a sum with the number alone. Each step samples from Samebit in
bfloat16 at temperature 0.7, takes a policy-gradient step in torch, and hands the new weights to the
running engine. The trainer's logprobs are the ones that were sampled, so the loop is truly on
policy and needs no importance correction.

Run it with `python examples/reinforcement_learning.py`. It takes a few minutes on two cores.
"""

import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from samebit import LLM, RequestOutput, SamplingParams
from samebit.training import exact, token_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.7
STEPS, QUESTIONS, ANSWERS = 16, 4, 8  # a step has that many questions, and answers to each


def padded(rows: list[list[int]], side: str) -> torch.Tensor:
    """With -1, which is no token."""
    return pad_sequence([torch.tensor(row) for row in rows], True, -1, padding_side=side)


def trainer_logprobs(
    policy: torch.nn.Module, results: list[RequestOutput]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The answers' logprobs, [answers, tokens], and which of them are not padding."""
    prompts = padded([r.prompt_token_ids for r in results for _ in r.outputs], "left")
    answers = padded([choice.token_ids for r in results for choice in r.outputs], "right")
    ids = torch.cat([prompts, answers], dim=1)
    output = policy(ids.clamp(min=0), attention_mask=ids >= 0, logits_to_keep=answers.shape[1] + 1)
    return token_logprobs(output.logits[:, :-1], answers.clamp(min=0), TEMPERATURE), answers >= 0


def train(policy: torch.nn.Module, llm: LLM) -> None:
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-5, fused=True)
    dice = random.Random(0)
    for step in range(STEPS):
        terms = [(dice.randrange(1, 6), dice.randrange(1, 6)) for _ in range(QUESTIONS)]
        params = SamplingParams(
            n=ANSWERS, temperature=TEMPERATURE, max_tokens=4, stop="\n", logprobs=0, seed=step
        )
        results = llm.generate([f"Q: {a} + {b}\nA:" for a, b in terms], params, use_tqdm=False)
        rewards = torch.tensor(
            [
                [float(choice.text.strip() == str(a + b)) for choice in result.outputs]
                for (a, b), result in zip(terms, results, strict=True)
            ]
        )
        sampled = [
            entries[token].logprob
            for result in results
            for choice in result.outputs
            for token, entries in zip(choice.token_ids, choice.logprobs, strict=True)
        ]

        logprobs, is_answer = trainer_logprobs(policy, results)
        difference = (logprobs[is_answer] - torch.tensor(sampled)).abs().max().item()
        print(f"step {step}: reward {rewards.mean():.2f}, logprobs differ by {difference}")

        advantages = (rewards - rewards.mean(dim=1, keepdim=True)).reshape(-1, 1)
        optimizer.zero_grad()
        (-advantages * logprobs)[is_answer].mean().backward()
        optimizer.step()
        llm.update_weights(policy.named_parameters())


# The optimizer keeps float32 weights, so that small steps add up. Both sides round them alike.
policy = exact(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), dtype="bfloat16")
with LLM(MODEL, dtype="bfloat16", device="cpu", logprobs_mode="processed_logprobs") as llm:
    train(policy.train(), llm)
