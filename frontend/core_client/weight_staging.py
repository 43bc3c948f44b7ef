"""One weight update, copied into a private folder of safetensors.

Every rank reads its shard from that folder, and a restarted engine reads it again, so the caller is
free to go on training or to overwrite its checkpoint.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from samebit.frontend.core_client.futures import resolve
from samebit.workers.loading.files import path_inside, read_json
from samebit.workers.loading.safetensors_header import find_tensors, tensors_in

if TYPE_CHECKING:
    import torch

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Weights = str | os.PathLike[str] | Tensors


class _Module(msgspec.Struct):
    path: str = ""


class StagedUpdate:
    """Its owner fills it and hands it to the core client. It is then applied whole, or not at all.

    An exception in its `with` block voids it, unless the cores have begun to load it.
    """

    def __init__(self, scratch: str) -> None:
        self.folder = tempfile.mkdtemp(prefix="weights-", dir=scratch)
        self.files: dict[str, Path] = {}  # by the tensor's name
        self.applied: Future[None] = Future()  # it is running once the cores have the update
        self.crashes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is not None:
            self.void()

    @property
    def is_void(self) -> bool:
        return self.applied.cancelled()

    def void(self) -> None:
        if self.applied.cancel():
            shutil.rmtree(self.folder, ignore_errors=True)

    def fail(self, error: Exception) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        resolve(self.applied, error)

    def add(self, weights: Weights) -> set[str]:
        """Copies the weights, and returns their names. A tensor replaces an earlier one."""
        try:
            if isinstance(weights, str | os.PathLike):
                return self._add_checkpoint(Path(weights).expanduser())
            return self._add_tensors(weights)
        finally:
            if self.is_void:  # by a task that was cancelled while this thread still wrote
                self.void()

    def add_serialized(self, blocks: Iterable[bytes]) -> str:
        """Adds one of the files that `serialize` gave, and returns its tensor's name."""
        incoming = Path(self.folder, "incoming")
        with incoming.open("wb") as file:
            file.writelines(blocks)
        if len(tensors := tensors_in(incoming)) != 1:
            raise ValueError(f"a file of the transfer holds {len(tensors)} tensors, and not one")
        incoming.replace(self.files.setdefault(tensors[0].name, self._next_file()))
        return tensors[0].name

    def _add_tensors(self, tensors: Tensors) -> set[str]:
        from safetensors.torch import save_file

        names = set()
        for name, value in _named(tensors):
            names.add(name)
            file = self.files.setdefault(name, self._next_file())
            save_file({name: _snapshot(name, value)}, file)
        return names

    def _next_file(self, module: str = "") -> Path:
        return Path(self.folder, module, f"model-{len(self.files):05}.safetensors")

    def _add_checkpoint(self, source: Path) -> set[str]:
        if source.is_file() and source.suffix == ".safetensors":
            found = [("", tensor) for tensor in tensors_in(source)]
        elif source.is_dir():
            modules = "", *_module_folders(source)
            found = [(m, tensor) for m in modules for tensor in find_tensors(source / m).values()]
        else:
            raise ValueError(f"{source} is neither a folder nor a .safetensors file")
        copies: dict[Path, Path] = {}
        for module, tensor in found:
            copy = copies.setdefault(tensor.path, self._next_file(module))
            self.files[os.path.join(module, tensor.name)] = copy
        # A hard link would be cheaper, but would follow a trainer that rewrites its file in place.
        for file, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        if any(_version(each.path.stat()) != _version(each.file_status) for _, each in found):
            raise ValueError(f"{source} changed while it was read; finish saving it, then update")
        return {tensor.name for _, tensor in found}


def serialize(tensors: Tensors) -> Iterator[bytes]:
    """Yields each tensor as a safetensors file, for an update that is staged elsewhere."""
    from safetensors.torch import save

    for name, value in _named(tensors):
        yield save({name: _snapshot(name, value)})


def _module_folders(source: Path) -> list[str]:
    """Returns the subfolders in which a sentence-transformers pipeline keeps weights."""
    if (source / "modules.json").exists():
        names = [module.path for module in read_json(source / "modules.json", list[_Module])]
    else:
        names = [path.name for path in source.glob("[0-9]_*")]
    folders = {name: path_inside(source, name) for name in names if Path(name) != Path()}
    kinds = ("*.safetensors", "*.bin")  # `find_tensors` refuses the second by name
    return [name for name, path in folders.items() if any(any(path.glob(k)) for k in kinds)]


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _named(tensors: Tensors) -> Iterator[tuple[str, Any]]:
    if not isinstance(tensors, Iterable):
        raise ValueError(
            f"weights must be a folder, a mapping or (name, tensor) pairs, not "
            f"{type(tensors).__name__}; for a torch module, pass its named_parameters()"
        )
    names = set()
    for index, pair in enumerate(tensors.items() if isinstance(tensors, Mapping) else tensors):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"item {index} of the update is not a (name, tensor) pair")
        if pair[0] in names:
            raise ValueError(f"the update holds {pair[0]!r} twice")
        names.add(pair[0])
        yield pair[0], pair[1]


def _snapshot(name: str, value: object) -> "torch.Tensor":
    """Returns a dense copy on the CPU, which shares its storage with no other tensor."""
    import numpy as np
    import torch

    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{name!r} must be a tensor, not {type(value).__name__}")
    if hasattr(value, "full_tensor"):
        raise ValueError(f"{name!r} is one rank's share of a tensor; pass its full_tensor()")
    if value.is_meta or value.is_quantized or value.layout != torch.strided:
        raise ValueError(f"{name!r} is a meta, quantized or sparse tensor; pass its dense values")
    return value.detach().to("cpu", copy=True).contiguous()
