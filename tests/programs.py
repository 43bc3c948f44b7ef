"""Runs a program to its end in a child process."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMEBIT = [os.path.join(sysconfig.get_path("scripts"), "samebit")]


def run(*command, status=0, variables=(), **options):
    """Returns the finished process, with its output as text. It must exit with `status`.

    `variables` are added to this process's environment, and `options` go to `subprocess.run`.
    """
    options = dict(capture_output=True, text=True, errors="replace") | options
    done = subprocess.run(command, env=os.environ | dict(variables), **options)
    printed = f"{(done.stdout or '')[-8000:]}{(done.stderr or '')[-4000:]}"
    assert status in (None, done.returncode), f"{command} exited with {done.returncode}:\n{printed}"
    return done


def run_python(*arguments, **options):
    """Returns what this Python prints when it is given these arguments."""
    return run(sys.executable, *arguments, **options).stdout.strip()
