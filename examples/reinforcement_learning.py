"""A reinforcement-learning loop in which the sampler and the scorer never disagree.

A tiny random Llama learns to write even token ids. Each round samples from Samebit, takes a torch
optimiser step, and hands the new weights to the running engine. Scoring the sampled tokens again
gives their logprobs back exactly, so an importance ratio built from the engine's numbers is 1 on
policy, and moves only because the weights did.

Run it with `python examples/reinforcement_learning.py`. It downloads nothing.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from samebit import LLM, SamplingParams

PROMPT = [1, 2, 3]
ROUNDS = 8


def rescore(llm: LLM, samples: list[list[int]]) -> torch.Tensor:
    scores = llm.loglikelihood([(PROMPT, tokens) for tokens in samples], use_tqdm=False)
    return torch.tensor([score.token_logprobs for score in scores])  # [samples, tokens]


def train(policy: LlamaForCausalLM, llm: LLM) -> None:
    optimiser = torch.optim.Adam(policy.parameters(), lr=0.01)
    for number in range(ROUNDS):
        params = SamplingParams(n=32, max_tokens=8, ignore_eos=True, logprobs=0, seed=number)
        [result] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
        samples = [choice.token_ids for choice in result.outputs]
        sampled = torch.tensor(
            [
                [step[token].logprob for token, step in zip(c.token_ids, c.logprobs, strict=True)]
                for c in result.outputs
            ]
        )
        difference = (rescore(llm, samples) - sampled).abs().max().item()

        tokens = torch.tensor(samples)
        rewards = (tokens % 2 == 0).float().mean(dim=1, keepdim=True)
        logits = policy(torch.tensor([PROMPT + sample for sample in samples])).logits
        logprobs = logits[:, len(PROMPT) - 1 : -1].log_softmax(-1).gather(-1, tokens[..., None])
        optimiser.zero_grad()
        (-(rewards - rewards.mean()) * logprobs.squeeze(-1)).mean().backward()
        optimiser.step()

        llm.update_weights(policy.named_parameters())
        moved = (rescore(llm, samples) - sampled).abs().max().item()
        print(
            f"round {number}: reward {rewards.mean():.2f}, rescoring differs by {difference}, "
            f"the update moved a logprob by {moved:.3f}"
        )


torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=32, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
policy = LlamaForCausalLM(config)
with tempfile.TemporaryDirectory() as folder:
    policy.save_pretrained(folder)
    with LLM(folder, skip_tokenizer_init=True) as llm:
        train(policy, llm)
