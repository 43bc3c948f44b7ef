"""Finds a draft model's files, and checks that its token ids mean what the model's do."""

from dataclasses import replace
from functools import partial

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.model import hub
from samebit.frontend.model.files import ModelFiles
from samebit.frontend.model.precheck import precheck
from samebit.frontend.model.tokenizer import Codec
from samebit.workers.protocol import CheckpointError


def find_draft(args: EngineArgs) -> hub.Folder | None:
    config = args.speculative_config or {}
    if (name := args.draft_model) is None:
        return None
    weights = args.load_format != "dummy"
    return hub.find_folder(
        name,
        revision=config.get("revision"),
        weights=weights,
        draft_layer=args.uses_draft_layer,
        takes_adapters=True,
        # A draft layer's checkpoint need not hold a whole model.
        check=None if args.uses_draft_layer else partial(precheck, _of_draft(args)),
        **args.hub_access,
    )


def check_vocabulary(args: EngineArgs, folder: hub.Folder, codec: Codec) -> None:
    """Refuses a draft with other tokens. Added ones may differ, as in a base and its chat model."""
    if args.uses_draft_layer:  # which takes the model's embedding, and needs no tokenizer
        return
    draft = ModelFiles.read(_of_draft(args), folder).codec
    assert draft is not None
    both = (codec.backend, draft.backend)
    added = {i for backend in both for i in backend.get_added_tokens_decoder()}
    ours, theirs = ({i: token for token, i in each.get_vocab().items()} for each in both)
    for i in sorted(ours.keys() & theirs.keys() - added):
        if ours[i] != theirs[i]:
            raise CheckpointError(
                f"the draft model {args.draft_model} has another vocabulary: its token {i} is "
                f"{theirs[i]!r}, and the model's is {ours[i]!r}; choose one with the same tokenizer"
            )


def _of_draft(args: EngineArgs) -> EngineArgs:
    """Returns the arguments without those that are about the model's own files."""
    quantization = (args.speculative_config or {}).get("quantization")
    return replace(
        args, tokenizer=None, tokenizer_revision=None, hf_overrides=None, quantization=quantization
    )
