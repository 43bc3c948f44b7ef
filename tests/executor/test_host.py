"""An engine inside someone's program."""

import asyncio
import contextlib
import gc
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import samebit
from samebit import LLM, SamplingParams
from samebit.kernels.cpu import _native
from tests.environments import environment
from tests.processes import engine_processes, has_ended, idle_share, ranks, wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, seed=0)
BOTH_MODES = pytest.mark.parametrize("multiprocessing", ["1", "0"], ids=["process", "thread"])
PREAMBLE = """\
import os, signal, sys, time
from samebit import LLM, SamplingParams
def answer(llm):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    return llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].token_ids
def work_for_long(llm):
    llm.generate(["Hello"] * 2000, SamplingParams(max_tokens=900, ignore_eos=True), use_tqdm=False)
"""


@pytest.fixture(scope="module")
def expected(tiny):
    with LLM(tiny(), num_threads=1) as llm:
        return llm.generate("Hello", GREEDY, use_tqdm=False)[0].outputs[0].token_ids


@pytest.fixture
def temp(tmp_path_factory):
    """A host's TMPDIR."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def start_host(tiny, temp, tmp_path):
    """Runs a script that has no main guard, with MODEL set, in a process group of its own."""

    def start(code, *, from_stdin=False, python=sys.executable, **variables):
        script = tmp_path / "host.py"
        script.write_text(f"{PREAMBLE}MODEL = {tiny()!r}\n{textwrap.dedent(code)}")
        checkout = str(Path(samebit.__file__).parent.parent)
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), checkout]))
        host = subprocess.Popen(
            [python, "-" if from_stdin else script.name],
            stdin=stack.enter_context(script.open()) if from_stdin else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(temp), "PYTHONPATH": path} | variables,
            process_group=0,
        )
        stack.enter_context(host)
        stack.callback(host.kill)
        return host

    with contextlib.ExitStack() as stack:
        yield start


def printed_lines(host):
    out, err = host.communicate(timeout=300)
    assert (host.returncode, err) == (0, "")
    return out.splitlines()


def mark_steps(in_children, folder):
    """Returns a file that appears once a worker has been given a large step."""
    mark = folder / "busy"
    in_children(f"before('submit')(lambda s: len(s.slots) > 1 and open('{mark}', 'w').close())")
    return mark


@pytest.mark.parametrize("from_stdin", [False, True])
def test_a_script_runs_once_beside_modules_with_our_folders_names(
    start_host, tmp_path, temp, expected, from_stdin
):
    for name in ("workers", "frontend", "executor", "engine_core"):
        (tmp_path / f"{name}.py").write_text("print('the host imports this')")
    code = """
        import workers
        sys.path[0] = os.devnull
        # This would break a child that looked in the host's folder.
        with open("pkgutil.py", "w") as file:
            file.write("raise SystemExit('shadowed')")
        print(answer(LLM(MODEL, num_threads=1)))
    """
    lines = printed_lines(start_host(code, from_stdin=from_stdin))
    assert lines == ["the host imports this", str(expected)]
    assert os.listdir(temp) == []


def test_children_run_the_hosts_copy_of_the_package(start_host, tmp_path, expected):
    copy = shutil.copytree(Path(samebit.__file__).parent, tmp_path / "samebit")
    with (copy / "workers" / "worker.py").open("a") as file:
        file.write(f"open('{tmp_path}/loaded', 'w').close()\n")
    shutil.copy(_native.__file__, copy / "kernels" / "cpu")
    python = environment(tmp_path / "env")
    host = start_host("print(answer(LLM(MODEL, num_threads=1)))", python=python)
    assert printed_lines(host) == [str(expected)]
    assert (tmp_path / "loaded").exists()


def test_what_children_print_stays_out_of_the_hosts_output(start_host, in_children, expected):
    in_children("before('submit')(lambda step: os.write(1, b'noise'))")
    host = start_host("print(answer(LLM(MODEL, num_threads=1)))")
    assert printed_lines(host) == [str(expected)]


@BOTH_MODES
def test_the_hosts_state_is_untouched(start_host, multiprocessing):
    code = """
        import asyncio, logging, random, numpy
        def state():
            return {
                "signals": [signal.getsignal(number) for number in signal.valid_signals()],
                "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
                "logging": (logging.root.level, list(logging.root.handlers)),
                "policy": type(asyncio.get_event_loop_policy()),
                "environment": dict(os.environ),
                "random": (random.getstate(), numpy.random.get_state()[1].tobytes()),
                "process": (os.getcwd(), list(sys.path), os.sched_getaffinity(0), os.nice(0)),
                "hooks": (sys.excepthook, sys.stdout, sys.getswitchinterval(), numpy.geterr()),
                "subnormals": float.fromhex("0x1p-1022") / 2,
            }
        before = state()
        llm = LLM(MODEL, num_threads=2)
        llm.generate("Hello", use_tqdm=False)
        print([key for key, value in state().items() if value != before[key]])
    """
    assert printed_lines(start_host(code, ENGINE_MULTIPROCESSING=multiprocessing)) == ["[]"]


@pytest.mark.parametrize(
    ("moment", "size"),
    [
        *((moment, 1) for moment in ("loading", "idle", "generating", "stopped", "forked")),
        ("generating", 2),
        *(pytest.param(moment, 2, marks=pytest.mark.slow) for moment in ("loading", "stopped")),
    ],
)
def test_a_killed_host_leaves_nothing(start_host, in_children, tmp_path, temp, moment, size):
    mark = mark_steps(in_children, tmp_path) if moment == "generating" else tmp_path / "reached"
    if moment == "loading":
        in_children(f"before('__init__')(lambda *_: (open('{mark}', 'w'), time.sleep(9999)))")
    host = start_host(f"""
        llm = LLM(MODEL, num_threads=1, tensor_parallel_size={size})
        llm.update_weights(MODEL)  # so that weights are staged on disk too
        if {moment == "generating"}:
            work_for_long(llm)
        if {moment == "forked"} and os.fork() == 0:
            sys.stdin.read()  # holds the host's descriptors open until the test ends
            os._exit(0)
        open("reached", "w")
        time.sleep(9999)
    """)
    wait_until(mark.exists)
    processes = engine_processes(host.pid)
    assert len(processes) == (1 if size == 1 else 1 + size)
    assert any(path.is_socket() for path in temp.glob("*/*"))
    assert not any("/dev/shm" in area.path for p in processes for area in p.memory_maps())
    if moment == "stopped":
        processes[0].suspend()
        wait_until(lambda: processes[0].status() == psutil.STATUS_STOPPED)
    host.kill()
    wait_until(lambda: all(map(has_ended, processes)))
    assert os.listdir(temp) == []


@BOTH_MODES
def test_five_engines_leave_no_process_thread_or_descriptor(start_host, multiprocessing):
    code = """
        import psutil
        def held():
            me = psutil.Process()
            return len(me.children(recursive=True)), me.num_threads(), me.num_fds()
        for _ in range(6):
            with LLM(MODEL, num_threads=2, max_logprobs=-1) as llm:
                params = SamplingParams(max_tokens=1, prompt_logprobs=-1)  # a large message
                llm.generate("Hello " * 20, params, use_tqdm=False)
                busy = held()
            time.sleep(0.1)  # a joined thread is still listed for a moment
            print(busy[0], held(), os.listdir(os.environ["TMPDIR"]), sep="|")
    """
    lines = printed_lines(start_host(code, ENGINE_MULTIPROCESSING=multiprocessing))
    assert len(lines) == 6
    assert len(set(lines)) == 1
    children_while_open, held, files = lines[0].split("|")
    assert (children_while_open, held[:3], files) == (multiprocessing, "(0,", "[]")


@BOTH_MODES
def test_ctrl_c_stops_the_call_and_leaves_the_engine_usable(start_host, expected, multiprocessing):
    code = """
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm = LLM(MODEL, num_threads=1)
        def interrupt():
            while not llm.stats().running:
                time.sleep(0.01)
            os.killpg(0, signal.SIGINT)  # to the whole group, as a terminal sends it
        threading.Thread(target=interrupt).start()
        try:
            work_for_long(llm)
        except KeyboardInterrupt:
            stats = llm.stats()
            print(stats.running, stats.waiting, stats.kv_blocks_total - stats.kv_blocks_free)
        print(answer(llm), llm.stats().restarts)
    """
    lines = printed_lines(start_host(code, ENGINE_MULTIPROCESSING=multiprocessing))
    assert lines == ["0 0 0", f"{expected} 0"]


@BOTH_MODES
def test_a_fork_neither_uses_nor_kills_the_engine(start_host, expected, multiprocessing):
    code = """
        import warnings
        from samebit import EngineDeadError
        warnings.simplefilter("ignore", DeprecationWarning)  # about forks of threaded programs
        llm = LLM(MODEL, num_threads=1)
        if os.fork() == 0:
            try:
                answer(llm)
            except EngineDeadError as error:
                print("forked" in str(error))
            llm.shutdown()
            sys.exit(0)  # runs the handlers and finalizers that it has inherited
        print(os.wait()[1], answer(llm), llm.stats().restarts)
    """
    lines = printed_lines(start_host(code, ENGINE_MULTIPROCESSING=multiprocessing))
    assert lines == ["True", f"0 {expected} 0"]


def test_a_suspended_host_raises_no_false_alarm(start_host, expected):
    host = start_host("""
        llm = LLM(MODEL, num_threads=1, stall_timeout=0.4)
        print(flush=True)
        input()
        time.sleep(0.5)
        print(answer(llm), llm.stats().restarts)
    """)
    host.stdout.readline()
    # As when a laptop sleeps or a container is paused. The host is the first to wake.
    everyone = [psutil.Process(host.pid), *engine_processes(host.pid)]
    for process in everyone:
        process.suspend()
    with pytest.raises(subprocess.TimeoutExpired):
        host.wait(1.2)
    for process in everyone:
        process.resume()
    print(file=host.stdin, flush=True)
    assert printed_lines(host) == [f"{expected} 0"]


def test_generate_works_inside_a_running_loop(tiny, expected):
    async def notebook_cell():
        with LLM(tiny(), num_threads=1) as llm:
            return llm.generate("Hello", GREEDY, use_tqdm=False)[0].outputs[0].token_ids

    assert asyncio.run(notebook_cell()) == expected


def test_a_forgotten_engine_ends_its_process(tiny, own_processes):
    llm = LLM(tiny(), num_threads=1)
    (core,) = own_processes()
    del llm
    gc.collect()
    wait_until(lambda: not core.is_running())


@pytest.mark.parametrize("size", [1, 2])
def test_an_idle_engine_uses_under_a_hundredth_of_a_core(start_host, size):
    host = start_host(f"""
        llm = LLM(MODEL, tensor_parallel_size={size})
        print(answer(llm), flush=True)
        input()
    """)
    host.stdout.readline()
    assert len(ranks(host.pid)) == (size if size > 1 else 0)
    everyone = [psutil.Process(host.pid), *engine_processes(host.pid)]
    idle_share(everyone, 0.3)  # compute threads spin briefly before they sleep
    assert idle_share(everyone, 2) < 0.01
