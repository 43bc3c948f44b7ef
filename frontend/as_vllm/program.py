"""The `vllm` program, and vLLM's modules that `python -m` runs."""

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
    sys.exit(main([*COMMANDS[__package__ or "vllm"], *sys.argv[1:]], metrics_prefix="vllm"))
