"""Loads a folder's tokenizer, as an object of transformers.

`tokenizer.json` decides the ids. A model's own tokenizer class, which `AutoTokenizer` picks, takes
only the vocabulary from that file and puts its own steps around it, so it can give other ids than
the model was trained on.
"""

import codecs
import inspect
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samebit.frontend.model.hub import VOCABULARIES
from samebit.workers.loading.files import read_optional_json
from samebit.workers.protocol import CheckpointError

logger = logging.getLogger("samebit")


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> Any:
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
        raise CheckpointError(
            f"{folder} holds no tokenizer; name one with tokenizer=, or pass "
            "skip_tokenizer_init=True and give prompts as token ids"
        )
    settings = read_optional_json(folder / "tokenizer_config.json")
    config = read_optional_json(folder / "config.json")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    of_model = _find_class(f"{config.get('model_type')}Tokenizer")
    own_class = _find_class(str(declared)) if declared else of_model
    has_code = "auto_map" in settings
    with _without_byte_order_marks(folder) as clean:
        if [name for name in VOCABULARIES if any(folder.glob(name))] == ["tekken.json"]:
            return _load_tekken(clean)
        if not (folder / "tokenizer.json").exists() or (has_code and trust_remote_code):
            if own_class and own_class is of_model and not has_code:  # AutoTokenizer's choice too
                return _load(own_class, clean)
            from transformers import AutoTokenizer  # which imports torch, unlike the classes

            return _load(AutoTokenizer, clean, trust_remote_code=trust_remote_code)
        from transformers import TokenizersBackend

        tokenizer = _load(TokenizersBackend, clean)
    tokenizer.name_or_path = str(folder)
    if tokenizer.chat_template is None:  # a model that can also read images may keep it apart
        tokenizer.chat_template = read_optional_json(folder / "chat_template.json").get(
            "chat_template"
        )
    if own_class:
        _take_defaults(tokenizer, own_class, settings)
    _lower_case_for_pipeline(tokenizer.backend_tokenizer, folder)
    _warn_of_conflicts(tokenizer, settings, folder)
    return tokenizer


def _load_tekken(folder: Path) -> Any:
    """Loads tekken.json so that every text starts with <s>, as Mistral's own library does."""
    from transformers import TokenizersBackend

    return _load(TokenizersBackend, folder, bos_token="<s>", eos_token="</s>", add_bos_token=True)


def _load(loader: Any, folder: Path, **options: Any) -> Any:
    try:
        return loader.from_pretrained(folder, **options)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {error}") from error


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """transformers fails on a mark in JSON, and reads one as text in a template or vocabulary."""
    patterns = ("*.json", "*.txt", "*.jinja", "additional_chat_templates/*.jinja")
    marked = {path for pattern in patterns for path in folder.glob(pattern) if _has_mark(path)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="samebit-tokenizer-") as scratch:
        for path in filter(Path.is_file, [*folder.glob("*"), *folder.glob(patterns[-1])]):
            copy = Path(scratch, path.relative_to(folder))
            copy.parent.mkdir(exist_ok=True)
            if path in marked:
                copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                copy.symlink_to(path)
        yield Path(scratch)


def _has_mark(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    except OSError:  # if the tokenizer needs this file, its loader will say so
        return False


def _find_class(wanted: str) -> Any:
    """Returns the class of transformers with this name, however the name is spelt, or None."""
    import transformers

    wanted = wanted.removesuffix("Fast").replace("-", "").replace("_", "").lower()
    for name in vars(transformers)["__all__"]:  # `dir` would take over a second
        if name.endswith("Tokenizer") and name.lower() == wanted:
            found = getattr(transformers, name)
            return found if issubclass(found, transformers.TokenizersBackend) else None
    return None


def _take_defaults(tokenizer: Any, own_class: Any, settings: dict[str, Any]) -> None:
    """Takes the EOS, the padding token and so on from the class, where older folders omit them."""
    for name, parameter in inspect.signature(own_class).parameters.items():
        is_unset = name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and name not in settings
        if is_unset and getattr(tokenizer, name) is None and isinstance(parameter.default, str):
            is_known = tokenizer.backend_tokenizer.token_to_id(parameter.default) is not None
            setattr(tokenizer, name, parameter.default if is_known else None)
    for name in ("model_input_names", "padding_side"):
        if name not in tokenizer.init_kwargs:
            # Among the keywords too, so that `save_pretrained` keeps it.
            tokenizer.init_kwargs[name] = getattr(own_class, name)
            setattr(tokenizer, name, getattr(own_class, name))


def _lower_case_for_pipeline(backend: Any, folder: Path) -> None:
    """Adds lower-casing to the tokenizer, if a sentence-transformers pipeline asks for it."""
    from tokenizers import normalizers

    paths = folder.glob("sentence_*_config.json") if (folder / "modules.json").exists() else ()
    if any(read_optional_json(path).get("do_lower_case") for path in paths) and not _lowers(
        backend
    ):
        steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _lowers(backend: Any) -> bool:
    return backend.normalizer is not None and "a" in backend.normalizer.normalize_str("A")


def _warn_of_conflicts(tokenizer: Any, settings: dict[str, Any], folder: Path) -> None:
    backend = tokenizer.backend_tokenizer
    added = backend.encode("").ids
    is_done = {
        "add_bos_token": tokenizer.bos_token_id in added,
        "add_eos_token": tokenizer.eos_token_id in added,
        "do_lower_case": _lowers(backend),
    }
    for name in is_done:
        if settings.get(name) is True and not is_done[name]:
            logger.warning(
                "%s: tokenizer_config.json sets %s, but tokenizer.json does not do that, and it "
                "decides the token ids",
                folder,
                name,
            )
