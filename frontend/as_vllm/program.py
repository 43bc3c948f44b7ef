"""The `vllm` program, and vLLM's modules that `python -m` runs."""

import os
import sys
from types import MappingProxyType

from samebit.frontend.cli import main

# The words that go before a module's own arguments.
COMMANDS = MappingProxyType(
    {
        "vllm": (),
        "vllm.entrypoints.cli.main": (),
        "vllm.entrypoints.openai.api_server": ("serve",),
        "vllm.entrypoints.openai.run_batch": ("run-batch",),
    }
)

if __name__ == "__main__":
    if "VLLM_API_KEY" in os.environ:  # or a server that was meant to be guarded would be open
        os.environ.setdefault("SAMEBIT_API_KEY", os.environ["VLLM_API_KEY"])
    sys.exit(main([*COMMANDS[__package__ or "vllm"], *sys.argv[1:]]))
