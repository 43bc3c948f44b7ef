"""vLLM's module paths, and the names in each. Any other path fails to import, as probes expect."""

import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import MappingProxyType, ModuleType
from typing import Any, NoReturn

import samebit
from samebit.frontend.as_vllm import program

VERSION = (0, 36, 0)  # also in site/vllm.egg-info, as no wheel may hold a second .dist-info

_OUTPUTS = """
    ClassificationOutput ClassificationRequestOutput CompletionOutput EmbeddingOutput
    EmbeddingRequestOutput PoolingOutput PoolingRequestOutput RequestOutput ScoringOutput
    ScoringRequestOutput
"""
_PROMPTS = "PromptType TextPrompt TokensPrompt"
_TRANSFER = "vllm.distributed.weight_transfer"
_SOURCES = "ModuleSource ParamMeta TrainerWeightTransferEngine VLLMWeightSyncClient WeightSource"
_CLIENTS = "HTTPVLLMWeightSyncClient LLMWeightSyncClient RayVLLMWeightSyncClient"
_VERSIONS = "__version__ __version_tuple__"

# A name comes from `samebit`, `helpers` or `weight_transfer`, or else it only has to import.
NAMES = MappingProxyType(
    {
        "vllm": f"""
            AsyncEngineArgs AsyncLLMEngine EngineArgs LLM LLMEngine ModelRegistry PoolingParams
            SamplingParams initialize_ray_cluster {_OUTPUTS} {_PROMPTS} {_VERSIONS}
        """,
        "vllm.config": "CompilationConfig ModelConfig PoolerConfig VllmConfig WeightTransferConfig",
        "vllm.config.pooler": "PoolerConfig",
        "vllm.config.weight_transfer": "WeightTransferConfig",
        "vllm.distributed": "cleanup_dist_env_and_memory",
        "vllm.distributed.parallel_state": """
            cleanup_dist_env_and_memory destroy_distributed_environment destroy_model_parallel
        """,
        _TRANSFER: f"WeightTransferTrainerFactory {_CLIENTS} {_SOURCES}",
        f"{_TRANSFER}.base": f"WeightTransferInitRequest WeightTransferUpdateRequest {_SOURCES}",
        f"{_TRANSFER}.clients": _CLIENTS,
        f"{_TRANSFER}.factory": "WeightTransferTrainerFactory",
        f"{_TRANSFER}.inproc_engine": "InprocTrainerInitInfo InprocTrainerWeightTransferEngine",
        f"{_TRANSFER}.ipc_engine": "IPCTrainerInitInfo IPCTrainerWeightTransferEngine",
        f"{_TRANSFER}.nccl_common": "trainer_init",
        f"{_TRANSFER}.nccl_engine": "NCCLTrainerInitInfo NCCLTrainerWeightTransferEngine",
        f"{_TRANSFER}.packed_tensor": "packed_nccl_broadcast_producer",
        "vllm.engine.arg_utils": "AsyncEngineArgs EngineArgs",
        "vllm.engine.async_llm_engine": "AsyncLLMEngine",
        "vllm.engine.llm_engine": "LLMEngine",
        "vllm.entrypoints.llm": "LLM",
        "vllm.inputs": _PROMPTS,
        "vllm.inputs.data": _PROMPTS,
        "vllm.logger": "init_logger",
        "vllm.logprobs": "Logprob",
        "vllm.lora.request": "LoRARequest",
        "vllm.outputs": _OUTPUTS,
        "vllm.platforms": "current_platform",
        "vllm.pooling_params": "PoolingParams",
        "vllm.renderers.hf": "resolve_chat_template",
        "vllm.sampling_params": """
            BeamSearchParams RequestOutputKind SamplingParams StructuredOutputsParams
        """,
        "vllm.tokenizers": "get_tokenizer",
        "vllm.transformers_utils.tokenizer": "get_tokenizer",
        "vllm.utils": "FlexibleArgumentParser random_uuid",
        "vllm.utils.argparse_utils": "FlexibleArgumentParser",
        "vllm.utils.network_utils": "get_ip get_open_port",
        "vllm.utils.print_utils": "print_embeddings",
        "vllm.v1.engine.async_llm": "AsyncLLM",
        "vllm.v1.engine.exceptions": "EngineDeadError",
        "vllm.v1.engine.llm_engine": "LLMEngine",
        "vllm.v1.metrics.reader": "Counter Gauge Histogram Metric Vector",
        "vllm.version": _VERSIONS,
    }
)


def install(package: ModuleType) -> None:
    finder = _Finder()
    finder.exec_module(package)
    sys.meta_path.insert(0, finder)


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.endswith(".__main__") and name.rpartition(".")[0] in program.COMMANDS:
            return spec_from_file_location(name, program.__file__)
        if name.startswith("vllm.") and _exists(name):
            return ModuleSpec(name, self, origin=__file__, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        public = [name for name in _names_in(module.__name__) if not name.startswith("_")]
        vars(module).update(__getattr__=partial(_look_up, module.__name__), __all__=public)


def _exists(module: str) -> bool:
    return any(f"{known}.".startswith(f"{module}.") for known in (*NAMES, *program.COMMANDS))


def _names_in(module: str) -> list[str]:
    return NAMES.get(module, "").split()


def _look_up(module: str, name: str) -> Any:
    if name not in _names_in(module):
        if _exists(f"{module}.{name}"):  # vLLM's own imports would have loaded it
            return import_module(f"{module}.{name}")
        raise AttributeError(f"{module} has no {name} here, where Samebit stands in for vLLM")
    if name.startswith("__version"):
        return ".".join(map(str, VERSION)) if name == "__version__" else VERSION
    from samebit.frontend.as_vllm import helpers, weight_transfer

    owner = next(
        (each for each in (samebit, helpers, weight_transfer) if hasattr(each, name)), None
    )
    return getattr(owner, name) if owner else _lacking(name)


class _Lacking(type):
    """A class, so that it can stand in annotations, in `isinstance` and among base classes."""

    def __call__(cls, *args: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(
            f"vLLM's {cls.__name__} does not exist in Samebit, which stands in for vLLM here; "
            "docs/from-vllm.md says what there is instead"
        )

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _lacking(f"{cls.__name__}.{name}")


@cache
def _lacking(name: str) -> type:
    return _Lacking(name, (), {})
