"""Run the real worker, warm-up and capture logic on a driver that only takes notes.

Triton chooses a binary for each launch as it would on a GPU, but compiles nothing, and tensors have
no memory. That counts launches, and shows what a capture must not do and what a warm-up has missed.
"""

import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import transformers
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from samebit.kernels.triton import backend
from samebit.kernels.triton.start_up import StartUpCheck
from samebit.workers import worker
from samebit.workers.protocol import MODEL_DRAFT, Outputs
from scripts.gpu.compiling import Compiler, judge
from scripts.gpu.jobs import Job
from scripts.gpu.speed import LLAMA_3_8B, MODELS
from tests.checkpoints import DECODERS, save_tiny
from tests.workers.driver import Driver, request
from tests.workers.published import PUBLISHED
from tests.workers.test_published_configs import shallow, written

# Layers are alike, and the vocabulary only makes loading slow.
SHAPE = LLAMA_3_8B | dict(num_hidden_layers=2, vocab_size=1024)
_LLAMA = LLAMA_3_8B | dict(
    architectures=["LlamaForCausalLM"], model_type="llama", num_hidden_layers=1
)


class MockGpu(Compiler):
    def __init__(self, capability=90):
        super().__init__(capability)
        self.loaded, self.captured = set(), set()  # binaries, as (kernel, key)
        self.graphs, self.faults = [], []
        self.collectives = Counter()  # by the index of the graph
        self._capturing = None

    def launch(self, kernel, grid, args, options):
        triton.runtime.driver.set_active(self)
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = self._load
            kernel.warmup(*args, grid=grid, **options)
        if self._capturing is not None:
            self._capturing[kernel.__name__] += 1

    def _load(self, *, key, fn, **_):
        if (fn.name, key) not in self.loaded:
            self.loaded.add((fn.name, key))
            self._outside_capture(f"loads {fn.name}")
        if self._capturing is not None:
            self.captured.add((fn.name, key))
        return True  # compile nothing

    def upload(self, out, values):
        self._outside_capture("uploads")

    def download(self, x):
        self._outside_capture("downloads")
        return lambda: np.zeros(x.shape, np.float32 if x.is_floating_point() else np.int32)

    def all_gather(self, out, part):
        self.collectives[len(self.graphs)] += self._capturing is not None

    def capture(self, body):
        launches = self._capturing = Counter()
        with _TorchWatch(self._outside_capture):
            body()
        self._capturing = None
        self.graphs.append(launches)
        return lambda: None

    def _outside_capture(self, deed):
        if self._capturing is not None:
            self.faults.append(f"a capture {deed}")

    def spare_bytes(self, utilization):
        return int(utilization * 80 * 2**30)

    def close(self):
        """Nothing is held."""


class CompilingGpu(MockGpu):
    launch = Compiler.launch


class _TorchWatch(TorchDispatchMode):
    def __init__(self, report):
        super().__init__()
        self._report = report

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self._report(f"calls torch's {function}")
        return function(*args, **(kwargs or {}))


def all_jobs():
    def job(name, function, **options):
        def run():
            with tempfile.TemporaryDirectory() as folder:
                counts, faults = function(folder, **options)
            assert not faults, "\n".join(faults)
            return counts

        return Job(name, run)

    yield from (job(f"Llama-3-8B on {n} rank(s)", rehearse, num_ranks=n) for n in (1, 2))
    for name in ("bfloat16", "mixture"):
        yield from (
            Job(f"launches: {name}, {n} rank(s)", partial(_counts, name, n)) for n in (1, 2, 8)
        )
    yield from (job(family, rehearse_family, family=family, max_loras=2) for family in DECODERS)


def rehearse(folder, num_ranks=1, shape=SHAPE, max_rows=1024):
    """Return a line of counts for the first of that many ranks, and the faults."""
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **shape).save_pretrained(folder)
    return _rehearse(folder, f"{shape['num_hidden_layers']} layers", num_ranks, max_rows)


def rehearse_family(folder, family, **config):
    """Likewise for a tiny checkpoint, on two ranks."""
    save_tiny(folder, family)
    return _rehearse(folder, ", ".join([family, *config]), 2, 16, **config)


def _try_without_comparing(check, backend, trials):
    """A device that computes nothing would be refused."""
    for trial in trials:
        trial(backend)


@contextmanager
def _worker_on(gpu, folder, num_ranks, **config):
    group = SimpleNamespace(rank=0, size=num_ranks, capturable=True, all_gather=gpu.all_gather)
    with (
        mock.patch.object(worker, "resolve_device", lambda _: "cuda"),
        mock.patch.object(backend, "Gpu", lambda _: gpu),
        mock.patch.object(StartUpCheck, "_check", _try_without_comparing),
        Driver(folder, group, **dict(load_format="dummy", dtype="bfloat16") | config) as driver,
    ):
        yield driver


def count_decode_steps(name, num_ranks, max_batch):
    """Returns a forward pass's launches and collectives, for each batch that is a power of two."""
    model, counts = MODELS[name], []
    limits = dict(max_num_batched_tokens=max_batch, max_num_seqs=max_batch, num_blocks=64)
    for layers in (1, 2):  # the rest are as the second
        gpu = MockGpu()
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(worker.Worker, "_load", lambda _: {}),
        ):
            model.config(model.shape | dict(num_hidden_layers=layers)).save_pretrained(folder)
            with _worker_on(gpu, folder, num_ranks, **limits):
                # The warm-up captures a forward pass for each power of two, the smallest first.
                passes = [i for i, graph in enumerate(gpu.graphs) if graph["_lookup"]]
                counts.append(
                    np.array([(gpu.graphs[i].total(), gpu.collectives[i]) for i in passes])
                )
    whole = counts[0] + (counts[1] - counts[0]) * (model.shape["num_hidden_layers"] - 1)
    return {2**power: tuple(whole[power].tolist()) for power in range(max_batch.bit_length())}


def _counts(name, num_ranks):
    counts = count_decode_steps(name, num_ranks, 256)
    launches = ", ".join(f"{count} at {batch}" for batch, (count, _) in counts.items())
    return f"launches by batch: {launches}; {counts[1][1]} collectives"


def compile_published(capability, dtype, name):
    """Compiles all that a start and a request launch, with one layer of each kind at full size."""
    config, text = shallow(name) if name in PUBLISHED else (dict(_LLAMA), {})
    whole = PUBLISHED.get(name, {})
    text |= {k: v for k, v in whole.get("text_config", whole).items() if k.endswith("_size")}
    gpu = CompilingGpu(capability)
    gpu.label = name
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(worker.Worker, "_load", lambda _: {}),  # no binary follows a weight
        _worker_on(gpu, written(Path(folder), config), 1, dtype=dtype, num_blocks=64) as driver,
    ):
        asked = request([5], Outputs(logprobs=1), temperature=1.0, top_p=0.9)
        driver.run([asked], num_tokens=1)
    return judge(gpu, dtype)


def _rehearse(folder, title, num_ranks, max_rows, **config):
    gpu = MockGpu()
    with _worker_on(gpu, folder, num_ranks, max_num_batched_tokens=max_rows, **config) as driver:
        at_start, num_graphs = set(gpu.loaded), len(gpu.graphs)
        driver.run([request([5])] * 3, num_tokens=3)
        if num_drafts := config.get("draft_layer_tokens"):
            driver.run_step(
                [(0, 3, 1 + num_drafts, 1 + num_drafts)], drafts={0: [MODEL_DRAFT] * num_drafts}
            )
        if len(gpu.graphs) > num_graphs:
            gpu.faults.append("the warm-up left a decode step to be captured later")
        driver.run([request([5] * (max_rows * 2 // 3))], num_tokens=2)
    late = gpu.loaded - at_start
    # Only the forward pass is captured. The logits and the sampler load theirs on first use.
    if missed := sorted({name for name, _ in late & gpu.captured}):
        gpu.faults.append(f"the warm-up left {', '.join(missed)} to be loaded later")
    counts = (
        f"{num_ranks} rank(s), {title}: "
        f"{min(graph.total() for graph in gpu.graphs)} to "
        f"{max(graph.total() for graph in gpu.graphs)} launches a step; "
        f"{len(at_start)} binaries and {num_graphs} graphs at start-up, "
        f"{len(late)} binaries later"
    )
    return counts, [f"{title}: {fault}" for fault in sorted(set(gpu.faults))]
