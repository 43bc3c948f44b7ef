"""Starting small engines, and reducing a result to what the promise covers."""

import pytest

from samebit import LLM
from samebit.frontend.exactness.records import to_record


def start(model, *, face=LLM, multiprocess=False, isa=None, **args):
    """An engine on one CPU thread, with no child process unless one is asked for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINE_MULTIPROCESSING", str(int(multiprocess)))
        if isa:
            patch.setenv("SAMEBIT_CPU_ISA", isa)
        return face(model, **{"num_threads": 1, "device": "cpu"} | args)


def generate(llm, prompts, params, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def bits(outputs):
    """Every token, text, logprob and array byte, with the seed and the fingerprint."""
    records = [to_record(output) | {"request_id": "", "num_cached_tokens": 0} for output in outputs]
    for record in records:
        del record["sampling_params"]["output_kind"]
    return records
