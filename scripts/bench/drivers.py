"""Runs one engine in its own environment, and takes orders as lines of JSON.

Only the standard library is imported up here, so that each engine pays for its own imports alone.
Every driver takes token ids, ignores end-of-sequence, and starts each run with nothing cached.
"""

import json
import os
import sys
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree


class Samebit:
    """The default settings, so the engine core is a second process, but with no drafts."""

    def __init__(self, model, threads, dtype):
        self.api = import_module("samebit")
        # An empty config means no drafts in every release.
        self.llm = self.api.LLM(model, device="cpu", num_threads=threads, speculative_config={})

    def describe(self):
        return {
            "version": self.api.__version__,
            "weights": self.llm.model_info.dtype,
            "threads": self.llm.args.num_threads,
            "settings": f"{self.llm.stats().cpu_isa}, fingerprint {self.llm.fingerprint}",
            "package": self.api.__file__,
            "weight_bytes": sum(self.llm.stats().weight_bytes),
        }

    def prepare(self, num_requests, length):
        self.llm.reset_prefix_cache()

    def generate(self, prompts, num_tokens, temperature, top_p, **options):
        params = self.api.SamplingParams(
            max_tokens=num_tokens, temperature=temperature, top_p=top_p, ignore_eos=True, **options
        )
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]


class Vllm(Samebit):
    def __init__(self, model, threads, dtype):
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, os.sched_getaffinity(0)))
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")  # GiB; every workload fits
        self.api = import_module("vllm")
        self.llm = self.api.LLM(model, dtype=dtype)

    def describe(self):
        return {
            "version": self.api.__version__,
            "weights": str(self.llm.llm_engine.model_config.dtype).removeprefix("torch."),
            "threads": len(os.environ["VLLM_CPU_OMP_THREADS_BIND"].split(",")),
            "settings": "compiled",
        }


class Transformers:
    """One static batch through `generate`."""

    auto = "AutoModelForCausalLM"

    def __init__(self, model, threads, dtype):
        import torch
        import transformers

        torch.set_num_threads(threads)
        self.torch = torch
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = getattr(transformers, self.auto).from_pretrained(model, dtype=dtype)
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0)

    def describe(self):
        return {
            "version": version("transformers"),
            "weights": str(self.model.dtype).removeprefix("torch."),
            "threads": self.torch.get_num_threads(),
            "settings": f"torch {self.torch.__version__}, {self.model.config._attn_implementation}",
        }

    def prepare(self, num_requests, length):
        pass

    def generate(self, prompts, num_tokens, temperature, top_p):
        width = max(map(len, prompts))
        ids = self.torch.tensor([[0] * (width - len(p)) + p for p in prompts])
        mask = self.torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
        with self.torch.inference_mode():
            out = self.model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=num_tokens,
                **(sampling if temperature else {}),
            )
        return out[:, width:].tolist()


class OpenVino:
    """`ContinuousBatchingPipeline`, with a 16-bit KV cache in place of its 8-bit default."""

    def __init__(self, model, threads, dtype):
        import numpy
        import openvino
        import openvino_genai

        self.numpy, self.openvino, self.genai = numpy, openvino, openvino_genai
        self.model, self.scheduler = model, openvino_genai.SchedulerConfig()
        self.scheduler.max_num_batched_tokens = 1024  # its default of 256 prefills more slowly
        self.scheduler.num_kv_blocks = 264  # of 32 tokens: the largest workload, and little more
        self.properties = {
            "INFERENCE_NUM_THREADS": threads,
            "KV_CACHE_PRECISION": "bf16" if dtype == "bfloat16" else "f16",
        }
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(
            model, self.scheduler, "CPU", self.properties
        )

    def describe(self):
        graph = ElementTree.parse(Path(self.model, "openvino_model.xml"))
        constants = graph.iterfind(".//layer[@type='Const']/data")
        stored = max(constants, key=lambda data: int(data.get("size"))).get("element_type")
        return {
            "version": version("openvino-genai"),
            "weights": {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}.get(stored, stored),
            "threads": self.properties["INFERENCE_NUM_THREADS"],
            "settings": f"{self.properties['KV_CACHE_PRECISION']} KV cache, "
            f"{self.scheduler.max_num_batched_tokens} tokens a step",
        }

    def prepare(self, num_requests, length):
        pass

    def generate(self, prompts, num_tokens, temperature, top_p):
        config = self.genai.GenerationConfig(max_new_tokens=num_tokens, ignore_eos=True)
        if temperature:
            config.do_sample, config.temperature, config.top_p = True, temperature, top_p
        tensors = [self.openvino.Tensor(self.numpy.array([p], self.numpy.int64)) for p in prompts]
        results = self.pipeline.generate(tensors, [config] * len(prompts))
        return [result.m_generation_ids[0] for result in results]


class LlamaCpp:
    """The batch API, one sequence a request, in a context sized for the workload."""

    def __init__(self, model, threads, dtype):
        import llama_cpp
        import numpy

        self.api, self.numpy, self.threads = llama_cpp, numpy, threads
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(os.fsencode(model), params)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self.model)
        )
        self.params = llama_cpp.llama_context_default_params()
        self.params.n_threads = self.params.n_threads_batch = threads
        self.params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.batch = llama_cpp.llama_batch_init(self.params.n_batch, 0, 1)
        self.context = self.shape = None

    def describe(self):
        from ctypes import create_string_buffer

        text = create_string_buffer(256)
        self.api.llama_model_desc(self.model, text, len(text))
        stored = text.value.decode().split()[-1]
        features = self.api.llama_print_system_info().decode().split()
        best = next((f for f in ("AMX_INT8", "AVX512_BF16", "AVX512", "AVX2") if f in features), "")
        return {
            "version": f"llama-cpp-python {self.api.__version__}",
            "weights": {"BF16": "bfloat16", "F16": "float16"}.get(stored, stored),
            "threads": self.api.llama_n_threads(self.context),
            "settings": f"{best} build, flash attention, f16 KV cache".strip(),
        }

    def prepare(self, num_requests, length):
        if self.shape != (num_requests, length):
            if self.context:
                self.api.llama_free(self.context)
            self.params.n_seq_max, self.params.n_ctx = num_requests, num_requests * length
            self.context = self.api.llama_init_from_model(self.model, self.params)
            self.shape = num_requests, length
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), True)

    def generate(self, prompts, num_tokens, temperature, top_p):
        sampler = self._sampler(temperature, top_p) if temperature else None
        outputs = [[] for _ in prompts]
        # (sequence, position, token, whether its logits are wanted)
        rows = [
            (sequence, position, token, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        for _ in range(num_tokens):
            for first in range(0, len(rows), self.params.n_batch):
                self._decode(rows[first : first + self.params.n_batch], sampler, outputs)
            rows = [
                (i, len(prompts[i]) + len(out) - 1, out[-1], True) for i, out in enumerate(outputs)
            ]
        if sampler:
            self.api.llama_sampler_free(sampler)
        return outputs

    def _sampler(self, temperature, top_p):
        api = self.api
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_temp(temperature))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_p(top_p, 1))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(0))
        return chain

    def _decode(self, rows, sampler, outputs):
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        for i, (sequence, _, _, wanted) in enumerate(rows):
            if wanted:
                outputs[sequence].append(self._choose(sampler, i))

    def _choose(self, sampler, row):
        if sampler:
            return self.api.llama_sampler_sample(sampler, self.context, row)
        # Quicker than its greedy sampler, which copies the row first.
        logits = self.api.llama_get_logits_ith(self.context, row)
        return int(self.numpy.ctypeslib.as_array(logits, (self.vocab_size,)).argmax())


class SamebitWithImages(Samebit):
    def look(self, prompt, image, edge):
        prompt = {"prompt": prompt, "multi_modal_data": {"image": image}}
        prompt["mm_processor_kwargs"] = {"size": {"longest_edge": edge}}
        params = self.api.SamplingParams(max_tokens=1, temperature=0)
        (output,) = self.llm.generate(prompt, params, use_tqdm=False)
        return output.outputs[0].token_ids[0], len(output.prompt_token_ids)


class TransformersWithImages(Transformers):
    auto = "AutoModelForImageTextToText"

    def __init__(self, model, threads, dtype):
        super().__init__(model, threads, dtype)
        self.processor = import_module("transformers").AutoProcessor.from_pretrained(model)

    def look(self, prompt, image, edge):
        size = {"longest_edge": edge}
        inputs = self.processor(text=prompt, images=[image], size=size, return_tensors="pt")
        with self.torch.inference_mode():
            (ids,) = self.model.generate(**inputs, max_new_tokens=1).tolist()
        return ids[-1], len(ids) - 1


class LlamaCppWithImages(LlamaCpp):
    """libmtmd, with its defaults. Pillow decodes the file, as for the others."""

    def __init__(self, model, threads, dtype):
        super().__init__(model, threads, dtype)
        self.mtmd, self.towers = import_module("llama_cpp.mtmd_cpp"), {}

    def load(self, mmproj):
        if mmproj not in self.towers:
            params = self.mtmd.mtmd_context_params_default()
            params.n_threads, params.use_gpu = self.threads, False
            self.towers[mmproj] = self.mtmd.mtmd_init_from_file(mmproj.encode(), self.model, params)
        self.tower = self.towers[mmproj]

    def look(self, prompt, image, edge):
        import ctypes

        mtmd, pixels = self.mtmd, image.tobytes()
        data = (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels)
        bitmap = mtmd.mtmd_bitmap_init(*image.size, data)
        text = prompt.encode().replace(b"<image>", mtmd.mtmd_default_marker())
        given = ctypes.pointer(mtmd.mtmd_input_text(text, len(text), False, True))
        chunks, bitmaps = mtmd.mtmd_input_chunks_init(), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        if mtmd.mtmd_tokenize(self.tower, chunks, given, bitmaps, 1):
            raise RuntimeError("mtmd_tokenize failed")
        each = [
            mtmd.mtmd_input_chunks_get(chunks, i)
            for i in range(mtmd.mtmd_input_chunks_size(chunks))
        ]
        tiles = [chunk for chunk in each if mtmd.mtmd_input_chunk_get_type(chunk)]
        if len(tiles) == 2:  # it reads a lone tile twice, which the model's processor does not
            each.remove(tiles[0])
        length = self.api.llama_pos(0)
        for chunk in each:
            where = length.value, 0, self.params.n_batch, chunk == each[-1], ctypes.byref(length)
            if mtmd.mtmd_helper_eval_chunk_single(self.tower, self.context, chunk, *where):
                raise RuntimeError("mtmd_helper_eval_chunk_single failed")
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return self._choose(None, -1), length.value


DRIVERS = {
    "samebit with images": SamebitWithImages,
    "transformers with images": TransformersWithImages,
    "llama.cpp with images": LlamaCppWithImages,
    "samebit": Samebit,
    "llama.cpp": LlamaCpp,
    "openvino": OpenVino,
    "transformers": Transformers,
    "vllm": Vllm,
}


def timed_run(driver, order):
    prompts = order["prompts"]
    driver.prepare(len(prompts), max(map(len, prompts)) + order["num_tokens"])
    start = time.perf_counter()
    tokens = driver.generate(**order)
    return {"seconds": time.perf_counter() - start, "tokens": tokens}


def timed_look(driver, prompt, path, edge, mmproj=None):
    from PIL import Image

    driver.prepare(1, 2048)
    if mmproj:
        driver.load(mmproj)
    start = time.perf_counter()
    token, length = driver.look(prompt, Image.open(path), edge)
    return {"seconds": time.perf_counter() - start, "token": token, "prompt_tokens": length}


def main():
    # Engines print, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    driver = DRIVERS[sys.argv[1]](**json.loads(sys.argv[2]))
    for line in sys.stdin:
        order = json.loads(line)
        if "path" in order:
            reply = timed_look(driver, **order)
        else:
            reply = timed_run(driver, order) if order else driver.describe()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
