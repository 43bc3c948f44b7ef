"""Samebit: LLM inference that returns the same bits, always."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samebit.frontend.async_llm import AsyncLLM as AsyncLLM
    from samebit.frontend.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from samebit.frontend.engine_args import EngineArgs as EngineArgs
    from samebit.frontend.errors import EngineDeadError as EngineDeadError
    from samebit.frontend.errors import QueueFullError as QueueFullError
    from samebit.frontend.errors import RequestError as RequestError
    from samebit.frontend.errors import RequestFailedError as RequestFailedError
    from samebit.frontend.limits import Limits as Limits
    from samebit.frontend.llm import LLM as LLM
    from samebit.frontend.outputs import CompletionOutput as CompletionOutput
    from samebit.frontend.outputs import EngineStats as EngineStats
    from samebit.frontend.outputs import LoglikelihoodOutput as LoglikelihoodOutput
    from samebit.frontend.outputs import Logprob as Logprob
    from samebit.frontend.outputs import PoolingOutput as PoolingOutput
    from samebit.frontend.outputs import PoolingRequestOutput as PoolingRequestOutput
    from samebit.frontend.outputs import RequestOutput as RequestOutput
    from samebit.frontend.params import PoolingParams as PoolingParams
    from samebit.frontend.params import RequestOutputKind as RequestOutputKind
    from samebit.frontend.params import SamplingParams as SamplingParams
    from samebit.frontend.params import StructuredOutputsParams as StructuredOutputsParams
    from samebit.frontend.prompts import ChatPrompt as ChatPrompt
    from samebit.frontend.prompts import TextPrompt as TextPrompt
    from samebit.frontend.prompts import TokensPrompt as TokensPrompt
    from samebit.frontend.records import load_outputs as load_outputs
    from samebit.frontend.records import save_outputs as save_outputs
    from samebit.frontend.verify import Verification as Verification

__version__ = "0.1.0"

# Every child process imports this package, so a name's module is loaded only when it is used.
_NAMES_BY_MODULE = {
    "async_llm": ("AsyncLLM",),
    "engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "errors": ("EngineDeadError", "QueueFullError", "RequestError", "RequestFailedError"),
    "limits": ("Limits",),
    "llm": ("LLM",),
    "outputs": (
        "CompletionOutput",
        "EngineStats",
        "LoglikelihoodOutput",
        "Logprob",
        "PoolingOutput",
        "PoolingRequestOutput",
        "RequestOutput",
    ),
    "params": ("PoolingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"),
    "prompts": ("ChatPrompt", "TextPrompt", "TokensPrompt"),
    "records": ("load_outputs", "save_outputs"),
    "verify": ("Verification",),
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)

    def __getattr__(name):
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"samebit.frontend.{module}"), name)
        raise AttributeError(f"module 'samebit' has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__all__]
