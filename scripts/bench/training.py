"""A training step with `samebit.training.exact`, against transformers' own."""

from scripts.bench.report import speedup
from tests.checkpoints import SMOL

# The dtype, the batch's shape, and whether only an adapter is trained.
TRIALS = [
    ("bfloat16", (8, 128), False),
    ("bfloat16", (1, 1024), False),
    ("bfloat16", (8, 128), True),
    ("float32", (4, 128), False),
]


def training(bench):
    """A training step with an exact forward pass, against transformers' own."""
    for dtype, (rows, length), lora in TRIALS:
        shape = rows, round(length * bench.scale)
        losses = [], []
        ours = _make_step(bench.model or SMOL, dtype, shape, lora, True, losses[0])
        theirs = _make_step(bench.model or SMOL, dtype, shape, lora, False, losses[1])
        what = f"a step in {dtype}{' with LoRA' * lora}, {shape[0]} × {shape[1]:,} tokens"
        yield speedup(what, *bench.take_turns([ours, theirs]), 0.8)
        assert abs(losses[0][-1] - losses[1][-1]) < 0.05, losses


def _make_step(name, dtype, shape, lora, is_exact, losses):
    """A step is the forward pass, the usual loss, the backward pass and AdamW. None is padded."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from samebit.training import exact

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    vocab_size = model.config.vocab_size
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    model = (exact(model) if is_exact else model).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step(seed):
        ids = torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(seed))
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return step


BENCHMARKS = (training,)
