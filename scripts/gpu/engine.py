"""The whole engine on a small random Llama: near transformers, and equal to itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from samebit import LoRARequest, SamplingParams
from samebit.engine_core import core
from samebit.frontend.exactness.records import to_record
from samebit.workers.communicators import ThreadCommunicator, ThreadGroup
from tests.checkpoints import save_tiny
from tests.engines import sampled, start
from tests.workers.driver import EVERYTHING, Driver, request, token_ids

# Deep enough for many matmul tiles and long enough for attention's segments, with Llama 3's heads.
GPU_SHAPE = dict(
    hidden_size=2048,
    intermediate_size=3072,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=128,
    max_position_embeddings=2048,
)
GPU_LENGTHS = (1100, 505, 1, 17, *range(2, 70))
INTERPRETER_LENGTHS = (21, 1, 6)
# Mean error in a logprob against float32 transformers, over the spread of the logits.
TOLERANCE = 3e-2


class EngineChecks:
    def __init__(self, folder, interpret):
        self.interpret = interpret
        self.device = "interpreter" if interpret else "cuda"
        self.model = _save_model(folder, {} if interpret else GPU_SHAPE)
        lengths = INTERPRETER_LENGTHS if interpret else GPU_LENGTHS
        self.prompts = [token_ids(length, seed) for seed, length in enumerate(lengths)]
        self.num_tokens = 3 if interpret else 16
        draws = [
            dict(temperature=0),
            dict(temperature=0.8, top_p=0.9, top_k=50, repetition_penalty=1.2),
            dict(temperature=1.0),
        ]
        common = dict(max_tokens=self.num_tokens, ignore_eos=True, logprobs=1, return_logits=True)
        self.params = [
            SamplingParams(seed=seed, **common, **draws[seed % 3]) for seed in range(len(lengths))
        ]

    def start(self, multiprocess=False, **args):
        defaults = dict(device=self.device, num_gpu_blocks_override=1024, max_num_seqs=128)
        args = defaults | dict(enable_prefix_caching=False, num_threads=None) | args
        return start(self.model, multiprocess=multiprocess, **args)

    def generate(self, **args):
        with self.start(**args) as llm:
            return llm.generate(self.prompts, self.params, use_tqdm=False)

    @cached_property
    def together(self):
        return self.generate()

    def logprobs_are_near_those_of_transformers(self):
        oracle = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        for output in self.together[:4]:
            self._assert_near(output, oracle)

    def _assert_near(self, output, oracle):
        ours = output.outputs[0]
        ids = torch.tensor([[*output.prompt_token_ids, *ours.token_ids[:-1]]])
        with torch.no_grad():
            theirs = oracle(ids).logits[0, -self.num_tokens :]
        error = (ours.logits.log_softmax(1) - theirs.log_softmax(1)).abs().mean() / theirs.std()
        assert error < TOLERANCE, f"the mean error is {error:.1e} of the spread"

    def the_start_up_check_finds_the_definitions_bits(self):
        with Driver(self.model, device=self.device, num_blocks=1024) as driver:
            assert not driver.worker._backend.inexact_ops

    def a_request_gets_the_same_bits_alone(self):
        with self.start() as llm:
            alone = [
                llm.generate([prompt], params, use_tqdm=False)[0]
                for prompt, params in zip(self.prompts[:12], self.params, strict=False)
            ]
        _assert_same(alone, self.together[:12])

    def chunks_and_block_size_change_no_bit(self):
        budget = 8 if self.interpret else 48
        assert budget < len(self.prompts[0])
        _assert_same(self.generate(max_num_batched_tokens=budget, block_size=32), self.together)

    def prefill_gives_the_bits_of_decode(self):
        texts = [[*out.prompt_token_ids, *out.outputs[0].token_ids[:-1]] for out in self.together]
        with self.start() as llm:
            params = SamplingParams(max_tokens=0, return_prompt_logits=True)
            scored = llm.generate(texts, params, use_tqdm=False)
        for index, (decoded, prefilled) in enumerate(zip(self.together, scored, strict=True)):
            ours, theirs = decoded.outputs[0].logits, prefilled.prompt_logits[-self.num_tokens :]
            assert ours.numpy().tobytes() == theirs.numpy().tobytes(), f"request {index} differs"

    def graphs_change_no_bit(self):
        _assert_same(self.generate(enforce_eager=True), self.together)

    def a_quantized_model_is_near_the_float_one_and_the_same_in_chunks(self):
        whole = self.generate(quantization="q8_0")
        _assert_same(self.generate(quantization="q8_0", max_num_batched_tokens=48), whole)
        ours, theirs = (side[0].outputs[0].logits[0] for side in (whole, self.together))
        assert 0 < (ours - theirs).abs().mean() / theirs.std() < 0.1

    def the_int8_cache_is_near_the_default_and_the_same_in_chunks(self):
        whole, budget = self.generate(kv_cache_dtype="int8"), 8 if self.interpret else 48
        chunked = self.generate(kv_cache_dtype="int8", max_num_batched_tokens=budget, block_size=32)
        _assert_same(chunked, whole)
        assert whole[0].arithmetic == self.together[0].arithmetic, "the start-up check differs"
        ours, theirs = (side[0].outputs[0].logits[0] for side in (whole, self.together))
        assert 0 < (ours - theirs).abs().mean() / theirs.std() < 0.1

    def adapters_are_near_a_merged_model_and_change_no_other_request(self):
        merged = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        adapter = _save_and_merge_adapter(Path(self.model, "adapter"), merged)
        adapters = [adapter, *[None] * (len(self.prompts) - 1)]
        with self.start(enable_lora=True) as llm:
            run = partial(llm.generate, use_tqdm=False)
            first, *others = run(self.prompts, self.params, lora_request=adapters)
            _assert_same(run(self.prompts[:1], self.params[0], lora_request=adapter), [first])
        _assert_same(others, self.together[1:])
        self._assert_near(first, merged)

    def a_draft_model_changes_no_bit(self):
        # It is the model itself, which would never be worth its time.
        with (
            mock.patch.object(core, "_draft_cost", lambda infos: 0.0),
            self.start(speculative_config={"model": self.model}) as llm,
        ):
            _assert_same(llm.generate(self.prompts, self.params, use_tqdm=False), self.together)
            assert llm.stats().draft_tokens_accepted, "no draft was accepted"

    def a_draft_layer_changes_no_bit(self):
        # The layer is random. It shares the model's noise, which at this heat often decides.
        model = save_tiny(Path(self.model, "hybrid"), "qwen3_5_text", "bfloat16")
        args = dict(device=self.device, load_format="dummy", num_gpu_blocks_override=1024)
        prompts, params = self.prompts[1:], sampled(self.num_tokens + 2, temperature=5, logprobs=1)
        with start(model, **args) as llm:
            plain = llm.generate(prompts, params, use_tqdm=False)
        with (
            mock.patch.object(core, "_draft_cost", lambda infos: 0.0),
            start(model, speculative_config={"method": "mtp"}, **args) as llm,
        ):
            _assert_same(llm.generate(prompts, params, use_tqdm=False), plain)
            assert llm.stats().draft_tokens_accepted, "no draft was accepted"

    def column_shards_on_one_device_change_no_bit(self):
        def run(communicator=None):
            requests = [request(prompt[:100], EVERYTHING) for prompt in self.prompts[:3]]
            try:
                with Driver(self.model, communicator, device=self.device) as driver:
                    return driver.run(requests, num_tokens=2, depth=2)
            except BaseException:
                group.abort()
                raise

        # Two ranks split the KV heads; three share them, and get uneven columns.
        for size in (2,) if self.interpret else (2, 3):
            group = ThreadGroup(size)
            with ThreadPoolExecutor(size) as pool:
                answers = list(pool.map(run, map(partial(ThreadCommunicator, group), range(size))))
            assert answers == [run()] * size, f"{size} shards differ from one"

    def ranks_in_processes_change_no_bit(self):
        size = 2 if self.interpret else min(torch.cuda.device_count(), 4)
        _assert_same(self.generate(multiprocess=True, tensor_parallel_size=size), self.together)

    def replicas_change_no_bit(self):
        _assert_same(self.generate(multiprocess=True, data_parallel_size=2), self.together)


def checks(interpret):
    """Returns the names of those checks that this machine can run."""
    names = [name for name in vars(EngineChecks) if name.count("_") > 2 and name[0] != "_"]
    if interpret:  # it has no warm-up, and no block of 32 divides its model
        left_out = ("start_up", "quantized", "draft_layer")  # the last has an interpreted test
        return [name for name in names if not any(word in name for word in left_out)]
    several = torch.cuda.device_count() > 1
    return [name for name in names if several or not name.startswith(("ranks", "replicas"))]


def run(folder, name, interpret):
    getattr(EngineChecks(folder, interpret), name)()


def _save_model(folder, shape):
    save_tiny(folder, "llama", "bfloat16", **shape)
    # Weights shrink as the model widens, or attention would pick one key and hide its sums.
    scale = (72 / shape.get("hidden_size", 72)) ** 0.5
    path = Path(folder, "model.safetensors")
    weights = {k: v * (scale if v.ndim > 1 else 1) for k, v in load_file(path).items()}
    save_file(weights, path, metadata={"format": "pt"})
    return str(folder)


def _save_and_merge_adapter(folder, model, rank=4):
    """Written without PEFT, which a GPU machine may lack."""
    factors, generator = {}, torch.Generator().manual_seed(0)
    for name, module in model.named_modules():
        if name.endswith(("embed_tokens", "v_proj", "gate_proj", "down_proj", "lm_head")):
            is_table = name.endswith("embed_tokens")
            weight = module.weight.data.T if is_table else module.weight.data
            height, width = weight.shape
            a = torch.randn(rank, width, generator=generator) / width**0.5
            b = torch.randn(height, rank, generator=generator) / 4
            weight += b @ a
            ending = "lora_embedding_{}" if is_table else "lora_{}.weight"
            for letter, factor in (("A", a), ("B", b)):
                factors[f"base_model.model.{name}.{ending.format(letter)}"] = factor
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(dict(r=rank, lora_alpha=rank)))
    return LoRARequest("random", 1, str(folder))


def _assert_same(outputs, expected):
    ours, theirs = (
        [to_record(output) | {"request_id": ""} for output in side] for side in (outputs, expected)
    )
    wrong = np.flatnonzero([a != b for a, b in zip(ours, theirs, strict=True)])
    assert not len(wrong), f"requests {wrong.tolist()} of {len(ours)} differ"
