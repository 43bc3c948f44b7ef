"""Images: the first token against other engines, and a stream's pauses while a tower works."""

import contextlib
import shutil
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import gguf

from samebit import RequestOutputKind, SamplingParams
from samebit.frontend.model.hub import find_folder
from scripts.bench import gguf_files
from scripts.bench.engines import PEER_DTYPE, TITLES, Engine
from scripts.bench.models import converted
from scripts.bench.report import Figure, speedup, table
from scripts.bench.timing import start_llm
from tests.checkpoints import SMOLVLM
from tests.environments import OFFLINE
from tests.images import picture
from tests.programs import run_python

PROMPT = "<|im_start|>User:<image>Describe this image.<end_of_utterance>\nAssistant:"
TILE, SPLIT = 512, 2048  # the processor's longest edge: for one tile, and SmolVLM's own
GOAL = 1.5


def _photograph(path, size):
    """No engine's time depends on what it shows."""
    picture(40, 30).resize(size).save(path, quality=90)
    return str(path)


def _mmproj(folder, file_type, edge):
    """llama.cpp takes the longest edge from this file alone."""

    def convert(target):
        if edge == SPLIT:
            flags = "--mmproj", "--outtype", file_type.lower(), "--outfile", target
            converter = gguf_files.source() / "convert_hf_to_gguf.py"
            run_python(converter, folder, *flags, variables=OFFLINE)
            return
        reader = gguf.GGUFReader(shutil.copy(_mmproj(folder, file_type, SPLIT), target), "r+")
        field = reader.get_field("clip.vision.preproc_image_size")
        field.parts[field.data[0]][0] = edge
        reader.data.flush()

    return str(converted(folder, f"mmproj-{edge}-{file_type}.gguf", convert))


def _start(bench, folder, peer):
    """Returns the Engine, and its options for each longest edge."""
    python, model, options = sys.executable, folder, {TILE: {}, SPLIT: {}}
    if peer == "llama.cpp":
        kind = "BF16" if PEER_DTYPE == "bfloat16" else "F16"
        python, model = gguf_files.python(), gguf_files.file_of(folder, kind)
        options = {edge: {"mmproj": _mmproj(folder, kind, edge)} for edge in options}
    return Engine(f"{peer} with images", python, model, bench.threads, TITLES[peer]), options


def images(bench):
    """SmolVLM's first token, from a JPEG file, against llama.cpp and transformers."""
    folder, rows, replies = find_folder(SMOLVLM, weights=True).path, [], {}
    names = "samebit", *(peer for peer in ("llama.cpp", "transformers") if peer in bench.peers)

    def run(engine, edge, seed):
        edge = edge if seed else TILE  # which is enough to warm up
        replies[engine] = engine.look(PROMPT, files[edge], edge, **engines[engine][edge])
        return replies[engine]["seconds"]

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        started = (_start(bench, folder, name) for name in names)
        engines = {stack.enter_context(engine): options for engine, options in started}
        files = {
            TILE: _photograph(Path(scratch, "tile.jpg"), (TILE, TILE)),
            SPLIT: _photograph(Path(scratch, "photograph.jpg"), (1600, 1200)),
        }
        for what, edge in (("one tile", TILE), ("a split photograph", SPLIT)):
            turns = bench.take_turns([partial(run, engine, edge) for engine in engines])
            for engine, seconds in zip(engines, turns, strict=True):
                counts = replies[engine]["prompt_tokens"], replies[engine]["token"]
                rows.append([what, engine.title, f"{median(seconds):.2f}", *counts])
            if peers := dict(zip(names[1:], turns[1:], strict=True)):
                best = min(peers, key=lambda name: median(peers[name]))
                yield speedup(f"first token of {what}, against {best}", turns[0], peers[best], GOAL)
    yield table(["image", "engine", "seconds", "prompt's tokens", "first token"], rows)


def image_pauses(bench):
    """The longest pause of a stream while SmolVLM reads five tiles for another request."""

    def prompt(edge, seed):
        image = picture(32, 32, seed).resize((edge, edge))
        settings = {"size": {"longest_edge": edge}}
        return dict(prompt=PROMPT, multi_modal_data={"image": image}, mm_processor_kwargs=settings)

    def one_tile(seed):
        llm.generate(prompt(TILE, seed), SamplingParams(max_tokens=1), use_tqdm=False)

    def longest_pause(seed):
        endless = SamplingParams(
            max_tokens=4000, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        llm.add_request("stream", "Once upon a time", endless)
        llm.step()
        llm.add_request(
            "image", prompt(2 * TILE if seed else TILE, seed), SamplingParams(max_tokens=1)
        )
        times, is_read = [time.perf_counter()], False
        while not is_read:
            ids = [output.request_id for output in llm.step()]
            times += [time.perf_counter()] * ("stream" in ids)
            is_read = "image" in ids
        llm.abort_request(["stream"])
        return max(later - earlier for earlier, later in pairwise([*times, time.perf_counter()]))

    with start_llm(SMOLVLM, num_threads=bench.threads, enable_prefix_caching=False) as llm:
        tiles, pauses = bench.take_turns([one_tile, longest_pause])
    measured = f"{max(pauses):.2f} s, where one tile takes {median(tiles):.2f} s"
    yield Figure("a stream's longest pause", measured, "one tile", max(pauses) <= median(tiles))


BENCHMARKS = images, image_pauses
