"""Starts, watches and ends child processes: the engine core, and its ranks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec

from samebit.executor.activity import read_stat
from samebit.executor.failures import describe_exit, describe_stall
from samebit.executor.lifeline import BEAT, DISMISSAL, SEND_FLAGS

GRACE_SECONDS = 2.0  # for a child to end by itself
# The kernels have their own threads, and these pools would only take cores and time.
SINGLE_THREADED_LIBRARIES = tuple(
    (f"{library}_NUM_THREADS", "1") for library in ("OMP", "OPENBLAS", "MKL")
)


def beat_interval(stall_timeout: float) -> float:
    return min(0.5, stall_timeout / 4)


class Child:
    """Runs `python -P -m module`, which must call `lifeline.run_child`.

    The child finds `settings` in `settings_file`. If this process dies, the child removes that
    file's folder and the `leftovers`. Given an `environment`, it leads a process group of its own,
    out of reach of the terminal's Ctrl-C; otherwise it shares both with this process.
    """

    def __init__(
        self,
        name: str,
        module: str,
        settings: msgspec.Struct,
        settings_file: Path,
        stall_timeout: float,
        *,
        environment: Mapping[str, str] | None = None,
        leftovers: Sequence[str] = (),
        descriptors: Sequence[int] = (),  # for it to inherit
    ) -> None:
        self.name = name
        self._exit_message = b""
        settings_file.write_bytes(msgspec.msgpack.encode(settings))
        arguments = [str(settings_file), str(os.getpid()), str(beat_interval(stall_timeout))]
        self.lifeline, other_end = socket.socketpair()
        with other_end:
            try:
                self.lifeline.setblocking(False)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *arguments, *leftovers],
                    stdin=other_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=descriptors,
                    process_group=None if environment is None else 0,
                )
            except BaseException:
                self.lifeline.close()
                raise
        self.pid = self._process.pid

    def listen(self) -> bool:
        """Returns whether a heartbeat has come. Raises EOFError, with the cause, at its end."""
        try:
            data = self.lifeline.recv(1 << 16)
        except BlockingIOError:
            if self._process.poll() is None:
                return False
            data = b""
        except ConnectionResetError:
            data = b""
        if data:
            self._exit_message += data.replace(BEAT, b"")
            return True
        cause = describe_exit(self._process.wait())
        message = self._exit_message.decode(errors="replace")
        raise EOFError(f"{cause}: {message}" if message else cause)

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> None:
        self._process.wait()

    def end_group(self) -> None:
        """End a child that leads a group, and all in it, stopped or not, and wait until they go."""
        # Asked first, so that it can reap its own children.
        with contextlib.suppress(OSError):
            self.lifeline.send(DISMISSAL, SEND_FLAGS)
        self._process.send_signal(signal.SIGCONT)
        self._wait_for_hangup()
        self._kill_group()
        self.reap()
        self._wait_for_group()
        self.lifeline.close()

    def _wait_for_hangup(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        self.lifeline.settimeout(GRACE_SECONDS)
        with contextlib.suppress(OSError):
            while self.lifeline.recv(1 << 16) and time.monotonic() < deadline:
                pass

    def _kill_group(self) -> bool:
        try:
            os.killpg(self.pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _wait_for_group(self) -> None:
        """Waits for a killed child's children, which hold memory that a restart needs."""
        deadline = time.monotonic() + 5 * GRACE_SECONDS
        while self._kill_group() and time.monotonic() < deadline:
            living = any(group == self.pid and s != "Z" for s, group in _read_states("/proc"))
            # They are ours to reap where this process is a container's first.
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-self.pid, os.WNOHANG)[0]:
                    pass
            if not living:
                return
            time.sleep(0.005)


def is_runnable(pid: int) -> bool:
    """Returns whether one of its threads runs or waits its turn, as on an overloaded machine."""
    return any(state == "R" for state, _ in _read_states(f"/proc/{pid}/task"))


def _read_states(folder: str) -> list[tuple[str, int]]:
    """Returns the state and the process group of each process or thread in a folder of /proc."""
    states = []
    with contextlib.suppress(OSError):
        for name in filter(str.isdigit, os.listdir(folder)):
            with contextlib.suppress(OSError, ValueError):
                state, _, group = read_stat(Path(folder, name, "stat"))[:3]
                states.append((state.decode(), int(group)))
    return states


class ChildWatch:
    """Raises `error` when a child has died or stalled.

    Silence is counted in checks and not read off a clock, so time that this process itself spent
    suspended is not held against a child.
    """

    def __init__(
        self, children: Sequence[Child], stall_timeout: float, error: type[Exception]
    ) -> None:
        self.interval = beat_interval(stall_timeout)
        self.descriptors = [child.lifeline.fileno() for child in children]
        self._silence = dict.fromkeys(children, 0.0)
        self._stall_timeout = stall_timeout
        self._error = error
        self._next_check = time.monotonic() + self.interval

    def check(self, readable: Collection[object]) -> None:
        now = time.monotonic()
        due = now >= self._next_check
        if due:
            self._next_check = now + self.interval
        for child, descriptor in zip(self._silence, self.descriptors, strict=True):
            if due or descriptor in readable:
                self._check_child(child, due)

    def _check_child(self, child: Child, due: bool) -> None:
        try:
            heard = child.listen()
        except EOFError as end:
            raise self._error(f"{child.name} {end}") from None
        if heard or (self._silence[child] > self.interval and is_runnable(child.pid)):
            self._silence[child] = 0.0
        elif due:
            self._silence[child] += self.interval
        if self._silence[child] > self._stall_timeout:
            raise self._error(f"{child.name} {describe_stall(self._stall_timeout)}")
