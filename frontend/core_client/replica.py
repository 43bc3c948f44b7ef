"""One engine core, as the frontend sees it: started, talked to, watched and ended."""

import os
import shutil
import site
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec
import zmq

import samebit
from samebit.engine_core.link import FROM_CORE, TO_CORE, ZmqLink
from samebit.engine_core.main import run_core
from samebit.engine_core.protocol import CoreConfig, Failed, FromCore, Ready, Shutdown, ToCore
from samebit.executor.channel import Context, Inbox, Outbox, socket_address
from samebit.executor.children import SINGLE_THREADED_LIBRARIES, Child, ChildWatch

_WAKE = "inproc://wake"
# A socket's path has at most 103 bytes (107 on Linux), and ours add up to 30 to this.
_MAX_TEMP_PATH_BYTES = 70


class CoreLost(RuntimeError):
    """The core or one of its ranks died, stalled or failed. The message is the cause."""


class Replica:
    """Starts a core and returns at once. The first message is Ready, or Failed.

    Should the host be killed, a core in its own process removes the folders in `leftovers`.
    """

    def __init__(
        self, config: CoreConfig, *, multiprocess: bool, leftovers: Sequence[str] = ()
    ) -> None:
        self.pid: int | None = None  # the core's, if it has a process
        self._owner = os.getpid()
        self._closed = False
        self._is_ready = False
        self._loss: str | None = None  # its cause
        self._watch: ChildWatch | None = None
        self._send_lock = threading.RLock()
        self._receive_lock = threading.RLock()
        with ExitStack() as stack:
            if multiprocess:
                self._start_process(config, leftovers, stack)
            else:
                self._start_thread(config, stack)
            self._resources = stack.pop_all()

    def send(self, message: ToCore) -> None:
        """Sends from any thread, without blocking. A message to a lost core is dropped."""
        self._post(self._outbox, message)

    def wake(self) -> None:
        """Make one `receive`, the present one or a later, return None."""
        self._post(self._waker, None)

    def receive(self) -> FromCore | None:
        """Wait for the next message. For one thread only. Once closed, it returns None."""
        with self._receive_lock:
            if self._closed:
                return None
            if self._loss is not None:
                raise CoreLost(self._loss)
            try:
                return self._next_message()
            except CoreLost as loss:
                self._loss = str(loss)
                raise

    def close(self) -> None:
        """End every process and thread and remove the files. In a fork, it does nothing."""
        if os.getpid() != self._owner:
            return
        with self._send_lock:
            self.wake()
            self._closed = True
        with self._receive_lock:
            self._resources.close()

    def _post(self, outbox: Outbox, message: ToCore | None) -> None:
        if os.getpid() == self._owner:
            with self._send_lock:
                if not self._closed:
                    outbox.send(message)

    def _next_message(self) -> FromCore | None:
        if not self._inbox.has_message():
            self._inbox.wait(None, self._watch)
        try:
            message = self._inbox.take()
        except MemoryError:  # a new core sends again all that the message held
            raise CoreLost("the host had no memory for a message from the engine core") from None
        if isinstance(message, Ready):
            self._is_ready = True
        elif isinstance(message, Failed):
            if self._is_ready:
                raise CoreLost(message.cause)
            self._loss = message.cause
        return message

    def _open_sockets(self, inbox: str, outbox: str, stack: ExitStack) -> Context:
        context: Context = zmq.Context()
        stack.callback(context.destroy, linger=0)
        self._inbox: Inbox[FromCore | None] = Inbox(context, [inbox, _WAKE], FromCore | None)
        self._outbox = Outbox(context, outbox)
        self._waker = Outbox(context, _WAKE)
        return context

    def _start_process(
        self, config: CoreConfig, leftovers: Sequence[str], stack: ExitStack
    ) -> None:
        folder = _make_private_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        core = Child(
            "the engine core",
            "samebit.engine_core",
            config,
            folder / "core.settings",
            config.stall_timeout,
            environment=_core_environment(config, folder),
            leftovers=leftovers,
        )
        stack.callback(core.end_group)
        self.pid = core.pid
        self._watch = ChildWatch([core], config.stall_timeout, CoreLost)
        inbox, outbox = (socket_address(folder, name) for name in (FROM_CORE, TO_CORE))
        self._open_sockets(inbox, outbox, stack)

    def _start_thread(self, config: CoreConfig, stack: ExitStack) -> None:
        from_core, to_core = f"inproc://{FROM_CORE}", f"inproc://{TO_CORE}"
        context = self._open_sockets(from_core, to_core, stack)
        link = ZmqLink(context, to_core, from_core, zero_copy=False)
        stack.callback(link.close)
        core = threading.Thread(
            target=run_core, args=(config, link), name="samebit-core", daemon=True
        )
        core.start()
        stack.callback(core.join)
        stack.callback(self._outbox.send, Shutdown())


def _make_private_folder() -> Path:
    parent = os.path.abspath(tempfile.gettempdir())
    # The path has to fit into a socket's address, and into PYTHONPATH.
    is_plain = parent.isprintable() and os.pathsep not in parent
    if not is_plain or len(os.fsencode(parent)) > _MAX_TEMP_PATH_BYTES:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="samebit-", dir=parent))


def _core_environment(config: CoreConfig, folder: Path) -> dict[str, str]:
    """Returns the environment of a core's process, which its ranks on this machine inherit."""
    environment = os.environ | dict(SINGLE_THREADED_LIBRARIES)
    # glibc would cache small freed blocks for each grammar thread, and they fragment the heap.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0")
    paths = [*_import_paths(folder), environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if config.executor != "ray":
        environment["NCCL_SOCKET_IFNAME"] = "lo"
    elif (ray := sys.modules.get("ray")) and ray.is_initialized():
        environment["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    return environment


def _import_paths(folder: Path) -> list[str]:
    """Returns the paths that a child needs to import this process's packages."""
    sites = {Path(path) for path in [*site.getsitepackages(), site.getusersitepackages()]}
    paths = []
    package = Path(samebit.__file__).absolute().parent
    if package.parent not in sites:
        # A link, because the folder above may be a checkout or the user's own, whose other
        # contents would shadow what is installed.
        links = folder / "path"
        links.mkdir()
        (links / "samebit").symlink_to(package)
        paths.append(str(links))
    roots = {Path(module.__path__[0]).absolute().parent for module in (msgspec, zmq)}
    return paths + sorted(str(root) for root in roots - sites)
