"""A child process's side of the socket that ties it to its parent.

The child sends heartbeats on it, and ends when the parent says so or is gone. This module imports
little, so that the heartbeats start before the slow imports do.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from samebit.executor.failures import describe_error

BEAT = b"\0"
DISMISSAL = b"x"
SEND_FLAGS = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_PR_SET_PDEATHSIG = 1


class Lifeline:
    def __init__(self, arguments: list[str]) -> None:
        settings, parent, interval, *self._leftovers = arguments
        self.settings_file = Path(settings)
        self.folder = self.settings_file.parent
        self.at_exit: list[Callable[[], None]] = []
        self._parent = int(parent)
        self._interval = float(interval)
        # It comes as standard input, which this process's own children must not inherit.
        self._socket = socket.socket(fileno=os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        threading.Thread(target=self._beat, name="samebit-lifeline", daemon=True).start()

    def say(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(data, SEND_FLAGS)

    def wait(self) -> NoReturn:
        """Waits to be ended by the parent, so that a last message arrives before the exit does."""
        while True:
            signal.pause()

    def fail(self, cause: str) -> NoReturn:
        """Exits and leaves the ranks to the parent, so that their deaths do not seem the cause."""
        self.say(cause.encode())
        os._exit(1)

    def exit(self, code: int) -> NoReturn:
        """End at once, from any thread: the main one may be deep in a kernel or a collective."""
        try:
            for callback in self.at_exit:
                callback()
        finally:
            os._exit(code)

    def _beat(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        # The socket alone is not enough: a fork of the parent keeps its other end open.
        while os.getppid() == self._parent and not poller.poll(self._interval * 1000):
            self.say(BEAT)
        if not self._is_dismissed():
            self.at_exit.append(self._remove_leftovers)
        self.exit(0)

    def _is_dismissed(self) -> bool:
        try:
            return self._socket.recv(1, socket.MSG_DONTWAIT) == DISMISSAL
        except OSError:
            return False

    def _remove_leftovers(self) -> None:
        # Twice, as the main thread may bind a socket in the folder during the first pass.
        for folder in 2 * [*self._leftovers, str(self.folder)]:
            shutil.rmtree(folder, ignore_errors=True)


def run_child(main: Callable[[Lifeline], NoReturn]) -> NoReturn:
    # The terminal's signals are for the host.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    # A stopped child must wake to see that its parent is gone. SIGKILL would not do here: this
    # signal also comes when only the thread that started the child ends.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    lifeline = Lifeline(sys.argv[1:])
    try:
        main(lifeline)
    except BaseException as error:
        lifeline.say(describe_error(error).encode())
        traceback.print_exc()
    finally:
        lifeline.exit(1)
