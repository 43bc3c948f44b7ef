"""Runs other people's programs, unmodified, against a wheel that is built from this checkout.

    python -m scripts.frameworks NAME... [--model MODEL]

Each is installed into .peers/ on first use, beside the wheel. Its check then runs there under
`samebit as-vllm`, with its telemetry off and no network but loopback. Exits with 1 if any fails.
"""

import argparse
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import samebit
from samebit.frontend.model.hub import find_folder
from scripts.frameworks import clients, vllm_examples
from tests.checkpoints import DISTILGPT2, GRANITE, SMOL
from tests.environments import OFFLINE, PEERS, environment, install_wheel, run_without_network
from tests.programs import ROOT

LANGCHAIN = "langchain==1.7.1", "langchain-openai==1.8.11", "langchain-anthropic==1.9.3"
# This Inspect imports a module that later versions of the protocol's package have dropped.
INSPECT = "inspect-ai==0.3.285", "agent-client-protocol==0.12.1"
# Each check's model and packages. Its module has a `check(model)` that yields rows of: what was
# checked, the figure, and whether it passes.
CHECKS = {
    "lm-eval": (DISTILGPT2, ["lm-eval[api,hf]==0.4.13"]),
    "agents": (GRANITE, ["openai-agents==0.28.0", *LANGCHAIN]),
    "clients": (None, [*INSPECT, "anthropic"]),
    "inspect-record": (SMOL, INSPECT),
    "trl": (SMOL, ["--upgrade", "trl", "peft"]),
    "langchain": (SMOL, ["langchain-community==0.4.2"]),
    "vllm-examples": (None, ["requests", "unearth==0.19.0"]),
}
FOR_SERVERS = "httpx", "openai", "psutil"  # which tests/servers.py imports


def run_outside(name, model):
    default, packages = CHECKS[name]
    python = environment(PEERS / name, *packages, *FOR_SERVERS)
    install_wheel(python)
    variables = {key: value for key, value in os.environ.items() if key.lower()[-6:] != "_proxy"}
    with tempfile.TemporaryDirectory() as folder:
        for package in ("scripts", "tests"):  # but not the checkout's Samebit
            Path(folder, package).symlink_to(ROOT / package)
        if default:
            model = find_folder(model or default, weights=True).path
        elif name == "clients":
            model = clients.prepare(Path(folder))
        else:
            variables["HF_HUB_CACHE"] = vllm_examples.prepare(python, Path(folder), model)
        command = [python.with_name("samebit"), "as-vllm", python, "-m", __package__, name]
        command += ["--inside", *(["--model", model] if model else [])]
        return run_without_network(*command, cwd=folder, env=variables | OFFLINE) == 0


def run_inside(name, model):
    assert Path(samebit.__file__).is_relative_to(sys.prefix), samebit.__file__
    module, verdicts = import_module(f"{__package__}.{name.replace('-', '_')}"), []
    for what, figure, passes in module.check(model):
        print(f"{'ok' if passes else 'FAILED':8}{name}, {what}: {figure}", flush=True)
        verdicts.append(passes)
    return bool(verdicts) and all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", choices=CHECKS)
    parser.add_argument("--model", help="another model; of vllm-examples, only this model's run")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    verdicts = [(run_inside if args.inside else run_outside)(n, args.model) for n in args.names]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
