"""What the tests of training share: a few sequences, and their logits from both sides."""

import random

import torch
from transformers import AutoModelForCausalLM

from samebit import SamplingParams
from tests.checkpoints import PAD, VOCAB_SIZE
from tests.engines import generate, start

_random = random.Random(0)
# The first is longer than any family's window, and has a padding token that is not padding.
SEQUENCES = [_random.choices(range(3, VOCAB_SIZE), k=length) for length in (50, 19, 1)]
SEQUENCES[0][7] = PAD


def load(folder, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def padded(sides=("right", "right", "right")):
    """transformers' inputs for SEQUENCES. A side may be "both"."""
    ids = torch.full((len(SEQUENCES), len(SEQUENCES[0])), PAD)
    mask = torch.zeros_like(ids)
    for row, (tokens, side) in enumerate(zip(SEQUENCES, sides, strict=True)):
        spare = ids.shape[1] - len(tokens)
        first = {"right": 0, "both": spare // 2, "left": spare}[side]
        ids[row, first : first + len(tokens)] = torch.tensor(tokens)
        mask[row, first : first + len(tokens)] = 1
    return dict(input_ids=ids, attention_mask=mask)


def trainer_bits(model, sides=("right", "left", "both")):
    inputs = padded(sides)
    return as_bytes(model(**inputs).logits[inputs["attention_mask"].bool()])


def engine_bits(llm, **options):
    params = SamplingParams(max_tokens=0, return_prompt_logits=True)
    return as_bytes(
        torch.cat([o.prompt_logits for o in generate(llm, SEQUENCES, params, **options)])
    )


def bits_of_folder(folder, **args):
    with start(folder, **args) as llm:
        return engine_bits(llm)


def as_bytes(x):
    assert x.dtype == torch.float32
    return x.detach().numpy().tobytes()


def gradients(model):
    """Of the usual loss, by name."""
    inputs = padded()
    model.zero_grad()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    model(**inputs, labels=labels).loss.backward()
    return {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}


def assert_near(ours, theirs, tolerance=1e-4):
    """Each tensor, relative to its norm. A key bias has a gradient of zero, and only noise."""
    assert ours.keys() == theirs.keys()
    floor = 1e-2 * torch.stack([grad.norm() for grad in theirs.values()]).median()
    errors = {
        name: (ours[name] - grad).norm() / grad.norm().clamp(min=floor)
        for name, grad in theirs.items()
    }
    worst = max(errors, key=errors.get)
    print(f"largest error: {errors[worst]:.1e}")
    assert all(error < tolerance for error in errors.values()), (worst, errors[worst])
