"""Check that ranks on two Ray nodes give the bits of size 1, through updates and crashes.

python scripts/ray_two_nodes.py

It needs Linux, Ray, iproute2, and root or user namespaces. The nodes are two network namespaces
joined by a virtual cable, with no route out, inside a process namespace that ends with the script.
"""

import contextlib
import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parent.parent))

from samebit import LLM
from samebit.frontend.model.hub import PIPELINE_FILES
from tests.checkpoints import save_tiny
from tests.environments import OFFLINE, run_without_network
from tests.processes import cores, has_ended, wait_until
from tests.programs import ROOT, run
from tests.traffic import KINDS, mixed_requests, run_offline

HEAD, OTHER = "192.0.2.1", "192.0.2.2"  # addresses that are reserved for examples
HUB_NAME, COMMIT = "samebit-check/tiny", "0" * 40
REQUESTS = mixed_requests(len(KINDS), length=6)
ON_RAY = dict(distributed_executor_backend="ray", num_threads=1, stall_timeout=5)


def make_other_node(root):
    """Returns the command that enters it. It cannot see `root`/head."""
    shell = f"mount -t tmpfs none '{root}/head' && echo && exec sleep infinity"
    holder = subprocess.Popen(
        ["unshare", "--net", "--mount", "sh", "-c", shell], stdout=subprocess.PIPE
    )
    if not holder.stdout.readline():
        sys.exit("could not make the second namespace")
    enter = ("nsenter", "--target", str(holder.pid), "--net", "--mount")
    run(*f"ip link add wire type veth peer name wire netns {holder.pid}".split())
    for prefix, address in (((), HEAD), (enter, OTHER)):
        run(*prefix, *f"ip address add {address}/24 dev wire".split())
        for link in ("lo", "wire"):
            run(*prefix, "ip", "link", "set", link, "up")
        # Ray learns its own address by asking for the route to a public one. Here every address
        # off the cable is the node itself, so the answer is right and nothing leads out.
        run(*prefix, *f"ip route add local default dev lo src {address} table main".split())
    return enter


def start_cluster(root, enter):
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    run(*ray, "get-auth-token", "--generate")  # into the temporary home that both nodes share
    start = [*ray, "start", "--disable-usage-stats"]
    start += ["--num-cpus=2", "--num-gpus=0", f"--object-store-memory={100 << 20}"]
    head = ["--head", "--include-dashboard=false", f"--temp-dir={root}/ray"]
    run(*start, *head, f"--node-ip-address={HEAD}")
    other = [f"--address={HEAD}:6379", f"--node-ip-address={OTHER}"]
    folders = {"TMPDIR": f"{root}/other/tmp", "HF_HUB_CACHE": f"{root}/other/hub"}
    run(*enter, *start, *other, variables=folders)


def put_in_hub_cache(model, cache):
    repository = cache / f"models--{HUB_NAME.replace('/', '--')}"
    shutil.copytree(model, repository / "snapshots" / COMMIT)
    (absent := repository / ".no_exist" / COMMIT).mkdir(parents=True)
    for name in PIPELINE_FILES:
        (absent / name).touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)


def actors():
    """Each rank's process, and whether it is on the other node."""
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if "ray::RankActor" in " ".join(process.cmdline()):
                network = os.readlink(f"/proc/{process.pid}/ns/net")
                found[process] = network != os.readlink("/proc/self/ns/net")
    return found


def listening_at(process):
    """Addresses and ports, read in the process's own network namespace, as psutil reads ours."""
    command = f"nsenter --target {process.pid} --net ss --no-header --listening -tnp"
    for line in subprocess.check_output(command.split(), text=True).splitlines():
        if f"pid={process.pid}," in line:
            address, _, port = line.split()[3].rpartition(":")
            yield address.strip("[]").replace("*", "::"), int(port)


def check(claim, holds):
    print(f"{'ok  ' if holds else 'FAIL'} {claim}", flush=True)
    return holds


def refusal(model, **options):
    try:
        LLM(model, **ON_RAY | options).shutdown()
    except ValueError as error:
        return str(error)
    return ""


def results_at_size_one(model):
    with LLM(model, num_threads=1, speculative_config=False) as llm:
        return run_offline(llm, REQUESTS)


def check_two_nodes(root, old, new):
    expected, updated = results_at_size_one(old), results_at_size_one(new)
    with LLM(HUB_NAME, tensor_parallel_size=3, **ON_RAY) as llm:
        yield check("three ranks span both nodes", set(actors().values()) == {False, True})
        yield check("they give the bits of size 1", run_offline(llm, REQUESTS) == expected)
        llm.update_weights(new)
        yield check("an update reaches both", run_offline(llm, REQUESTS) == updated != expected)
        faults = [("rank", signal.SIGKILL), ("rank", signal.SIGSTOP), ("core", signal.SIGKILL)]
        for restarts, (victim, number) in enumerate(faults, 1):
            before, start = actors(), time.monotonic()
            (max(before, key=before.get) if victim == "rank" else cores()[0]).send_signal(number)
            same = run_offline(llm, REQUESTS) == updated and llm.stats().restarts == restarts
            claim = f"the bits hold after {number.name} to a {victim}"
            yield check(f"{claim} ({time.monotonic() - start:.0f} s)", same)
            wait_until(lambda before=before: all(map(has_ended, before)))
    wait_until(lambda: not actors())
    yield check("no actor and no copy of weights is left", not list(root.glob("*/tmp/samebit-*")))


def check_one_node(old):
    with LLM(old, tensor_parallel_size=2, **ON_RAY) as llm:
        same = run_offline(llm, REQUESTS) == results_at_size_one(old)
        yield check("two ranks that fit on one node give the bits of size 1", same)
        # Ray's own port for each actor is the cluster's affair.
        found = [place for process in actors() for place in listening_at(process)]
        listeners = [address for address, port in found if not 10002 <= port <= 19999]
        on_loopback = all(ipaddress.ip_address(address).is_loopback for address in listeners)
        yield check("and listen on loopback only", len(listeners) == 3 and on_loopback)


def check_replicas(old):
    """It ends the other node, so it comes last."""
    expected = results_at_size_one(old)
    with LLM(old, data_parallel_size=2, **ON_RAY | dict(num_threads=2)) as llm:
        yield check("two replicas take a node each", sorted(actors().values()) == [False, True])
        yield check("they give the bits of size 1", run_offline(llm, REQUESTS) == expected)
        lost = os.readlink(f"/proc/{max(actors(), key=actors().get).pid}/ns/net")
        for process in psutil.process_iter():  # this script's own process namespace
            with contextlib.suppress(psutil.Error, OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == lost:
                    process.kill()
        same = run_offline(llm, REQUESTS) == expected and llm.stats().replicas_ready == 1
        yield check("and one finishes the work when the other's node is lost", same)


def check_all(root):
    old, new = save_tiny(root / "old"), save_tiny(root / "new", seed=1)
    for node in ("head", "other"):
        put_in_hub_cache(old, root / node / "hub")
    enter = make_other_node(root)
    yield check("no cluster is refused", "ray start" in refusal(old, tensor_parallel_size=2))
    start_cluster(root, enter)
    os.environ["RAY_ADDRESS"] = f"{HEAD}:6379"
    yield from check_two_nodes(root, old, new)
    yield from check_one_node(old)
    yield check("too many ranks are refused", "has 4" in refusal(old, tensor_parallel_size=5))
    yield check("missing GPUs are refused", "has 0" in refusal(old, device="cuda"))
    unshared = shutil.copytree(old, root / "head" / "model")
    refused = f"{OTHER} lacks" in refusal(unshared, tensor_parallel_size=3)
    yield check("a folder that one node lacks is refused", refused)
    run(*enter, "cp", "-r", new, unshared)
    refused = f"{OTHER} differs" in refusal(unshared, tensor_parallel_size=3)
    yield check("and so is one that holds other weights there", refused)
    yield from check_replicas(old)


def main():
    if os.getpid() == 1 and len(sys.argv) == 2:
        return int(not all(list(check_all(Path(sys.argv[1])))))
    # Ray's sockets lie deep inside, and their paths are limited to 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        for node in ("head", "other"):
            os.makedirs(f"{root}/{node}/tmp")
        variables = {
            "HOME": root,
            "TMPDIR": f"{root}/head/tmp",
            "HF_HUB_CACHE": f"{root}/head/hub",
            "RAY_AUTH_MODE": "token",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
            "PYTHONPATH": str(ROOT),
        }
        kept = {name: value for name, value in os.environ.items() if name in ("PATH", "LANG")}
        command = sys.executable, os.path.abspath(__file__), root
        return run_without_network(*command, env=kept | OFFLINE | variables, cwd=root)


if __name__ == "__main__":
    sys.exit(main())
