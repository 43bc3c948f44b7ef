"""Makes the checks of loading on a model whose weights are still on the hub."""

from collections.abc import Sequence
from pathlib import Path

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.model import gguf_tokenizer
from samebit.workers.loading.files import read_index
from samebit.workers.loading.gguf.header import Header, part_paths
from samebit.workers.protocol import WorkerConfig


def precheck(args: EngineArgs, source: Path | Header, files: Sequence[str]) -> None:
    """Takes a folder that has only its settings so far, or a GGUF file's header.

    `files` are those that hold the weights.
    """
    from samebit.workers.models import open_checkpoint  # slow to import, and seldom needed
    from samebit.workers.stored_draft import model_with_draft_layer, require_draft_layer
    from samebit.workers.stored_model import StoredModel

    checkpoint = open_checkpoint(source, args.hf_overrides)
    has_tensors = isinstance(source, Header) and args.load_format != "dummy"
    config = WorkerConfig(
        model=str(checkpoint.path),
        load_format="auto" if has_tensors else "dummy",
        quantization=args.quantization if has_tensors else None,
        max_model_len=args.max_model_len,
    )
    (stored := StoredModel(config, checkpoint)).check()
    if args.uses_draft_layer:
        model_with_draft_layer(stored.description)
    if args.uses_draft_layer and args.draft_model is None and args.load_format != "dummy":
        # The tensors' names are known unless a further file may hold the layer.
        if isinstance(source, Header) and len(files) == len(part_paths(source.path)):
            tensors = open_checkpoint(source, draft_layer=True).find_tensors()
            require_draft_layer(stored.description, checkpoint, tensors)
        elif isinstance(source, Path) and set((index := read_index(source)).values()) == set(files):
            require_draft_layer(stored.description, checkpoint, index)
    if isinstance(source, Header) and not (args.skip_tokenizer_init or args.has_other_tokenizer):
        gguf_tokenizer.load_tokenizer(source)
