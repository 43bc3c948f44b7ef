"""Samebit: LLM inference that returns the same bits, always."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samebit.frontend.api.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from samebit.frontend.api.engine_args import EngineArgs as EngineArgs
    from samebit.frontend.api.errors import EngineDeadError as EngineDeadError
    from samebit.frontend.api.errors import EnginePausedError as EnginePausedError
    from samebit.frontend.api.errors import QueueFullError as QueueFullError
    from samebit.frontend.api.errors import RequestError as RequestError
    from samebit.frontend.api.errors import RequestFailedError as RequestFailedError
    from samebit.frontend.api.limits import Limits as Limits
    from samebit.frontend.api.lora import LoRARequest as LoRARequest
    from samebit.frontend.api.outputs import ClassificationOutput as ClassificationOutput
    from samebit.frontend.api.outputs import (
        ClassificationRequestOutput as ClassificationRequestOutput,
    )
    from samebit.frontend.api.outputs import CompletionOutput as CompletionOutput
    from samebit.frontend.api.outputs import EmbeddingOutput as EmbeddingOutput
    from samebit.frontend.api.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
    from samebit.frontend.api.outputs import EngineStats as EngineStats
    from samebit.frontend.api.outputs import LoglikelihoodOutput as LoglikelihoodOutput
    from samebit.frontend.api.outputs import Logprob as Logprob
    from samebit.frontend.api.outputs import PoolingOutput as PoolingOutput
    from samebit.frontend.api.outputs import PoolingRequestOutput as PoolingRequestOutput
    from samebit.frontend.api.outputs import RequestOutput as RequestOutput
    from samebit.frontend.api.outputs import ScoringOutput as ScoringOutput
    from samebit.frontend.api.outputs import ScoringRequestOutput as ScoringRequestOutput
    from samebit.frontend.api.outputs import WeightSpan as WeightSpan
    from samebit.frontend.api.params import PoolingParams as PoolingParams
    from samebit.frontend.api.params import RequestOutputKind as RequestOutputKind
    from samebit.frontend.api.params import SamplingParams as SamplingParams
    from samebit.frontend.api.params import StructuredOutputsParams as StructuredOutputsParams
    from samebit.frontend.api.pooler_config import PoolerConfig as PoolerConfig
    from samebit.frontend.api.prompts import ChatPrompt as ChatPrompt
    from samebit.frontend.api.prompts import ImageTile as ImageTile
    from samebit.frontend.api.prompts import PromptType as PromptType
    from samebit.frontend.api.prompts import TextPrompt as TextPrompt
    from samebit.frontend.api.prompts import TokensPrompt as TokensPrompt
    from samebit.frontend.as_vllm import as_vllm as as_vllm
    from samebit.frontend.async_llm import AsyncLLM as AsyncLLM
    from samebit.frontend.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from samebit.frontend.exactness.records import load_outputs as load_outputs
    from samebit.frontend.exactness.records import save_outputs as save_outputs
    from samebit.frontend.exactness.verify import Verification as Verification
    from samebit.frontend.llm import LLM as LLM
    from samebit.frontend.llm_engine import LLMEngine as LLMEngine

__version__ = "0.2.0"

# Every child process imports this package, so a name's module is loaded only when it is used.
_NAMES_BY_MODULE = {
    "async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "as_vllm": ("as_vllm",),
    "api.engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "api.errors": (
        "EngineDeadError",
        "EnginePausedError",
        "QueueFullError",
        "RequestError",
        "RequestFailedError",
    ),
    "api.limits": ("Limits",),
    "api.lora": ("LoRARequest",),
    "llm": ("LLM",),
    "llm_engine": ("LLMEngine",),
    "api.outputs": (
        "ClassificationOutput",
        "ClassificationRequestOutput",
        "CompletionOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "EngineStats",
        "LoglikelihoodOutput",
        "Logprob",
        "PoolingOutput",
        "PoolingRequestOutput",
        "RequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
        "WeightSpan",
    ),
    "api.params": (
        "PoolingParams",
        "RequestOutputKind",
        "SamplingParams",
        "StructuredOutputsParams",
    ),
    "api.pooler_config": ("PoolerConfig",),
    "api.prompts": ("ChatPrompt", "ImageTile", "PromptType", "TextPrompt", "TokensPrompt"),
    "exactness.records": ("load_outputs", "save_outputs"),
    "exactness.verify": ("Verification",),
}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)

    def __getattr__(name):
        if name == "training":
            return import_module("samebit.training")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"samebit.frontend.{module}"), name)
        raise AttributeError(f"module 'samebit' has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__all__]
