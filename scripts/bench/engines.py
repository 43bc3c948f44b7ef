"""An engine in a process of its own, as the comparison sees it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from scripts.bench.peers import HERE, NO_TELEMETRY

# Every file is local by now, and nothing has to be reached from another machine.
ENVIRONMENT = NO_TELEMETRY | {"HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}


class Engine:
    def __init__(self, name, python, model, threads, dtype):
        """Start it and wait for one token, which is what `seconds_to_first_token` counts."""
        self.name = name
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        settings = json.dumps({"model": model, "threads": threads, "dtype": dtype})
        start = time.perf_counter()
        self._process = subprocess.Popen(
            [python, "-P", HERE / "drivers.py", name, settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | ENVIRONMENT,
            process_group=0,
        )
        self.generate([list(range(100, 132))], 1)
        self.seconds_to_first_token = time.perf_counter() - start

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._log.close()

    def describe(self):
        return self._ask({})

    def generate(self, prompts, num_tokens, temperature=0.0, top_p=1.0, **options):
        """Return the tokens, and the seconds that they took inside the engine's process."""
        order = {"prompts": prompts, "num_tokens": num_tokens, "temperature": temperature}
        reply = self._ask(order | {"top_p": top_p} | options)
        counts = [len(tokens) for tokens in reply["tokens"]]
        if counts != [num_tokens] * len(prompts):
            raise RuntimeError(f"{self.name} gave {counts} tokens, not {num_tokens} a request")
        return reply["tokens"], reply["seconds"]

    def peak_mib(self):
        """The sum of each process's peak resident size."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._tree())
        return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in statuses) / 1024

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._tree())

    def wait_until_idle(self):
        """Thread pools spin for a while after their work, and would slow the next engine."""
        for _ in range(50):
            before = self.cpu_seconds()
            time.sleep(0.1)
            if self.cpu_seconds() - before < 0.005:
                return
        raise RuntimeError(f"{self.name} keeps a core busy while it has nothing to do")

    def _tree(self):
        root = psutil.Process(self._process.pid)
        processes = [root, *root.children(recursive=True)]
        return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]

    def _ask(self, order):
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(order), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        self._log.seek(0)
        raise RuntimeError(f"{self.name} ended:\n{self._log.read()[-3000:]}")
