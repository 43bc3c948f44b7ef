"""The GPU check's baseline does all the work of a Llama, so that it is fair to time against."""

import torch
import transformers

from scripts.gpu.baseline import Baseline


def test_the_baseline_computes_what_transformers_does_in_prefill_and_decode(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.fill_(1)
    baseline = Baseline(model.config, "cpu", torch.float32)
    baseline.embedding, baseline.output = model.model.embed_tokens.weight, model.lm_head.weight
    baseline.layers = [
        [
            torch.cat([heads.q_proj.weight, heads.k_proj.weight, heads.v_proj.weight]),
            heads.o_proj.weight,
            torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            mlp.down_proj.weight,
        ]
        for heads, mlp in ((layer.self_attn, layer.mlp) for layer in model.model.layers)
    ]
    ids, cache = torch.arange(3, 21).view(2, 9), baseline.cache(2, 9)
    ours = [baseline.logits(ids[:, :8], cache, 0), baseline.logits(ids[:, 8:], cache, 8)]
    torch.testing.assert_close(torch.stack(ours, 1), model(ids).logits[:, 7:], atol=1e-4, rtol=0)
