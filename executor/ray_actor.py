"""What runs in a Ray actor: one rank, and the copying of files to its node."""

import hashlib
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import ray
from msgspec.structs import replace

from samebit.executor.activity import Activity, read_activity
from samebit.executor.messages import Command, Start
from samebit.executor.rank import Rank
from samebit.kernels.interface import Communicator
from samebit.workers.communicators import Store, connect_processes, host_tcp_store, join_tcp_store


def file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def list_files(folder: str) -> dict[str, tuple[int, int]]:
    """Returns each file's size and time of change. Nodes with equal results share the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): file_version(path) for path in files}


def hash_files(folder: str, names: list[str]) -> list[str]:
    def digest(name: str) -> str:
        with open(os.path.join(folder, name), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as threads:
        return list(threads.map(digest, names))


def _own_gpu_index() -> int:
    """Returns this actor's GPU, the only visible one unless Ray is told not to hide the rest."""
    if not (own := ray.get_gpu_ids()):
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # Ray's ids are entries of this list
    return int(own[0]) if visible is None else visible.split(",").index(str(own[0]))


class RankActor:
    """Runs one rank, which listens for the other ranks at `address`."""

    def __init__(self, rank: int, size: int, address: str) -> None:
        self._index, self._size, self._address = rank, size, address
        self._rank = Rank(rank, self._connect)
        self._decoder = msgspec.msgpack.Decoder(Command)
        self._store: Store | None = None
        self._thread_id = 0  # of the thread that runs steps

    def handle(self, data: bytes) -> bytes:
        self._thread_id = threading.get_native_id()
        command = self._decoder.decode(data)
        if isinstance(command, Start):
            index = _own_gpu_index()
            command.placements = [replace(each, gpu_index=index) for each in command.placements]
        return msgspec.msgpack.encode(self._rank.handle(command))

    @ray.method(concurrency_group="health")  # type: ignore[untyped-decorator]
    def ping(self) -> tuple[int, Activity]:
        """Returns the pid and the step thread's activity. It answers during a long step too."""
        return os.getpid(), read_activity(self._thread_id)

    def host_store(self) -> int:
        self._store, port = host_tcp_store(self._address)
        return port

    def join_store(self, address: str, port: int) -> None:
        self._store = join_tcp_store(address, port)

    def find_model(
        self, folder: str, files: list[str], hub_name: str | None, revision: str | None
    ) -> str | None:
        """Returns the model's folder on this node, fetching it from the hub if it can."""
        if all(os.path.isfile(os.path.join(folder, name)) for name in files):
            return folder
        if hub_name is None:
            return None
        from huggingface_hub import hf_hub_download

        paths = [hf_hub_download(hub_name, name, revision=revision) for name in files]
        return paths[0].removesuffix(os.sep + files[0])

    def find_unshared(self, folder: str, files: dict[str, tuple[int, int]]) -> list[str]:
        """Returns those of the core's `files` that have another size or time of change here."""
        return [name for name in files if file_version(Path(folder, name)) != files[name]]

    def hash_files(self, folder: str, names: list[str]) -> list[str]:
        return hash_files(folder, names)

    def place_folder(self, folder: str, files: dict[str, tuple[int, int]]) -> str:
        """Returns `folder` if this node shares it, or else a new one to fill with a copy."""
        return folder if list_files(folder) == files else tempfile.mkdtemp(prefix="samebit-")

    def append_to_file(self, path: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def _connect(self, gpu_index: int | None) -> Communicator | None:
        if self._store is None:
            return None
        return connect_processes(self._store, self._index, self._size, gpu_index, self._address)
