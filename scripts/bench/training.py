"""Time a training step with `samebit.training.exact` against transformers', taking turns.

python -m scripts.bench.training [bfloat16] [long] [lora] [float32]
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from samebit.training import exact
from scripts.bench.report import Target
from scripts.bench.timing import main, take_turns
from tests.checkpoints import SMOL

GOAL = 1.25


def compare(rounds, dtype, shape, adapter=None):
    """A step is the forward pass, the usual loss, the backward pass and AdamW. None is padded."""
    losses = {}

    def make_step(wrap):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=getattr(torch, dtype))
        model = wrap(get_peft_model(model, adapter) if adapter else model).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

        def step(seed):
            ids = torch.randint(49_152, shape, generator=torch.Generator().manual_seed(seed))
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[wrap is exact] = loss.item()

        return step

    theirs, ours = take_turns([make_step(lambda model: model), make_step(exact)], rounds)
    assert abs(losses[True] - losses[False]) < 0.05, losses
    kind = f"{dtype} with LoRA" if adapter else dtype
    what = f"a training step in {kind}, {shape[0]} × {shape[1]:,} tokens"
    measured = f"{ours / theirs:.2f}×: {ours:.2f} s against {theirs:.2f} s"
    yield Target(what, f"at most {GOAL}×", measured, ours / theirs <= GOAL)


def bfloat16(rounds):
    return compare(rounds, "bfloat16", (8, 128))


def long(rounds):
    return compare(rounds, "bfloat16", (1, 1024))


def lora(rounds):
    return compare(rounds, "bfloat16", (8, 128), LoraConfig(r=16, target_modules="all-linear"))


def float32(rounds):
    return compare(rounds, "float32", (4, 128))


if __name__ == "__main__":
    main(__doc__, [bfloat16, long, lora, float32])
