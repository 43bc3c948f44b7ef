"""All that the frontend takes from a model's folder. Workers read the weights and the config."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.model import gguf_tokenizer, hub, settings
from samebit.frontend.model.load_tokenizer import load_tokenizer
from samebit.frontend.model.tokenizer import Codec
from samebit.workers.loading.files import read_optional_json
from samebit.workers.loading.gguf.header import read_header
from samebit.workers.protocol import CheckpointError


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    codec: Codec | None
    declared_eos_ids: tuple[int, ...]
    # Released fingerprints lack these, so each result records them among its parameters.
    extra_eos_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]
    pooling_defaults: tuple[object, ...]
    truncation_side: str  # the end that the tokenizer's settings say to cut
    names_pooling: bool  # the files say how to pool, so the model was trained to embed
    refusals: Mapping[str, str | None]  # by task or use: why the files at hand cannot serve it

    @classmethod
    def read(cls, args: EngineArgs, folder: hub.Folder) -> Self:
        header_of = cache(read_header)  # a vocabulary takes a while to read
        tokenizer = None
        if not args.skip_tokenizer_init:
            path = _find_tokenizer(args, folder)
            if path.is_dir():
                tokenizer = load_tokenizer(path, trust_remote_code=args.trust_remote_code)
            else:
                tokenizer = gguf_tokenizer.load_tokenizer(header_of(path))
        if folder.path.is_dir():
            generation = read_optional_json(folder.path / "generation_config.json")
            eos_ids = settings.read_eos_token_ids(folder.path, args.hf_overrides)
            extra_eos_ids = []
            names_pooling = (folder.path / "modules.json").exists()
        else:
            generation = gguf_tokenizer.generation_config(header_of(folder.path))
            eos_ids, extra_eos_ids = generation["eos_token_id"], generation["extra_eos_token_ids"]
            metadata = header_of(folder.path).metadata
            names_pooling = bool(
                metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
            )
        defaults, unfollowed = settings.read_sampling_defaults(
            generation, args.generation_config, args.override_generation_config or {}
        )
        for_pooling = folder.explain_lack(hub.PIPELINE_FILES)
        return cls(
            codec=None if tokenizer is None else Codec(tokenizer),
            declared_eos_ids=tuple(eos_ids),
            extra_eos_ids=tuple(extra_eos_ids),
            sampling_defaults=defaults,
            pooling_defaults=args.pooler_config.for_fingerprint() if args.pooler_config else (),
            truncation_side="right" if tokenizer is None else tokenizer.truncation_side,
            names_pooling=names_pooling,
            refusals={
                "generate": folder.explain_lack(hub.GENERATION_FILES),
                "embed": for_pooling,
                "classify": for_pooling,
                "sampling_defaults": unfollowed,
            },
        )

    def eos_token_ids(self, vocab_size: int) -> tuple[int, ...]:
        ids = {*self.declared_eos_ids, self.codec.eos_token_id if self.codec else None}
        return tuple(sorted(i for i in ids if i is not None and 0 <= i < vocab_size))

    def fingerprint(self, model_digest: str, vocab_size: int) -> str:
        """Results are stored under these, so a new part is hashed only where it is in use."""
        digest = None if self.codec is None else self.codec.digest
        parts: tuple[object, ...] = (model_digest, digest, self.eos_token_ids(vocab_size))
        if self.truncation_side == "left":
            parts += ("truncation_side=left",)
        parts += self.pooling_defaults
        return sha256(repr(parts).encode()).hexdigest()[:16]


def _find_tokenizer(args: EngineArgs, folder: hub.Folder) -> Path:
    if args.has_other_tokenizer:
        name, revision = args.tokenizer or args.model, args.tokenizer_revision
        folder = hub.find_folder(
            name, revision=revision, code=args.trust_remote_code, **args.hub_access
        )
    if lack := folder.explain_lack(hub.TOKENIZER_FILES):
        raise CheckpointError(lack)
    return folder.path
