"""Samebit and its peers, each in a process of its own, as a comparison sees them."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from samebit.frontend.cli.workloads import Workload
from scripts.bench import machine
from scripts.bench.timing import for_round
from tests.environments import OFFLINE
from tests.processes import status_bytes
from tests.servers import Server

TITLES = {
    "samebit": "Samebit",
    "llama.cpp": "llama.cpp",
    "openvino": "OpenVINO GenAI",
    "transformers": "transformers",
    "vllm": "vLLM",
}
# Without bfloat16 instructions, float32 is the peers' fastest unquantized arithmetic.
PEER_DTYPE = "bfloat16" if machine.has_bfloat16() else "float32"


class Engine:
    def __init__(self, driver, python, model, threads, title=None):
        """Starts it and waits for one token."""
        self.driver, self.title = driver, title or TITLES[driver]
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        settings = json.dumps({"model": str(model), "threads": threads, "dtype": PEER_DTYPE})
        self._process = subprocess.Popen(
            [python, "-P", Path(__file__).with_name("drivers.py"), driver, settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | OFFLINE | {"VLLM_HOST_IP": "127.0.0.1"},
            process_group=0,
        )
        self.generate([list(range(100, 132))], 1)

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
        """Returns the tokens, and the seconds that they took inside the engine's process."""
        order = {"prompts": prompts, "num_tokens": num_tokens, "temperature": temperature}
        reply = self._ask(order | {"top_p": top_p} | options)
        counts = [len(tokens) for tokens in reply["tokens"]]
        if counts != [num_tokens] * len(prompts):
            raise RuntimeError(f"{self.title} gave {counts} tokens, not {num_tokens} a request")
        return reply["tokens"], reply["seconds"]

    def look(self, prompt, path, edge, **options):
        """Returns the first token after an image's file, the prompt's length, and the seconds."""
        return self._ask({"prompt": prompt, "path": path, "edge": edge} | options)

    def run(self, workload, vocab_size, seed):
        """Returns the seconds of one round. Only Samebit is asked for logprobs."""
        workload = for_round(workload, seed)
        options = {"logprobs": workload.logprobs} if self.driver == "samebit" else {}
        sampling = workload.tokens_out, workload.temperature, workload.top_p
        return self.generate(workload.prompts(vocab_size, seed), *sampling, **options)[1]

    def peak_mib(self):
        """The sum of each process's peak resident size."""
        root = psutil.Process(self._process.pid)
        return status_bytes([root, *root.children(recursive=True)], "VmHWM") / 2**20

    def _ask(self, order):
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(order), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        self._log.seek(0)
        raise RuntimeError(f"{self.title} ended:\n{self._log.read()[-3000:]}")


def assert_alike(engines, threads, vocab_size):
    """Requires equal threads and weights, and next tokens that only the same weights would give."""
    prompts = Workload(16, 12, 1).prompts(vocab_size, seed=0)
    ours, weights = engines[0].generate(prompts, 1)[0], engines[0].describe()["weights"]
    for engine in engines:
        tokens, facts = engine.generate(prompts, 1)[0], engine.describe()
        agreed = sum(mine == theirs for mine, theirs in zip(ours, tokens, strict=True))
        if agreed < 12:  # rounding may tip a near tie
            raise RuntimeError(f"{engine.title} agrees with Samebit on only {agreed} of 16 tokens")
        if facts["weights"] not in (weights, PEER_DTYPE):
            raise RuntimeError(f"{engine.title} has {facts['weights']} weights, not {weights}")
        if facts["threads"] != threads:
            raise RuntimeError(f"{engine.title} uses {facts['threads']} threads")


def serving(python, model, threads, *flags):
    flags += f"--num-threads={threads}", "--served-model-name=m", "--disable-log-stats"
    return Server(model, *flags, "--speculative-config={}", program=[python, "-P", "-m", "samebit"])


def run_streamed(server, workload, vocab_size, seed):
    """Runs a round over HTTP, with a connection for each request."""

    async def stream_all(workload):
        prompts = workload.prompts(vocab_size, seed)
        await asyncio.gather(*(_stream(server.port, prompt, workload) for prompt in prompts))

    asyncio.run(stream_all(for_round(workload, seed)))


async def _stream(port, prompt, workload):
    """The client shares the server's cores, so it reads each event as it comes and parses none."""
    fields = {"model": "m", "prompt": prompt, "max_tokens": workload.tokens_out, "temperature": 0}
    fields |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(fields)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    reply = (await reader.read()).decode()
    writer.close()
    assert re.search(rf'"completion_tokens": ?{workload.tokens_out}\b', reply), reply[-500:]
