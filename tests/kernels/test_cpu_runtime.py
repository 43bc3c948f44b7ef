"""The thread pool and memory, as a host program sees them."""

import mmap
import os
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.interface import Attention, Norm
from tests import processes
from tests.kernels.ops.harness import Device, assert_same_bits, ints, normal, set_chunks

WIDTH = 256


class Chain:
    """A program in which each of many small phases adds to the last one's result, so that an item
    that is lost, run twice or run early shows."""

    def __init__(self, num_threads, layers=40, communicator=None, columns=((0, WIDTH),)):
        backend = CpuBackend("bfloat16", num_threads=num_threads, communicator=communicator)
        start, end = columns[communicator.rank if communicator else 0]
        matrix = Device(backend).matrix(normal(0, WIDTH, WIDTH)[start:end] / 16)
        self.backend, self.batch, self.x = backend, backend.batch(1, 64), normal(1, 64, WIDTH)
        normed, rows = backend.zeros(self.x.shape, "bfloat16"), self.batch.rows
        norm = Norm("rms", np.ones(WIDTH, np.float32), None, 1e-5)

        def body():
            for _ in range(layers):
                backend.norm(normed, self.x, norm, rows)
                backend.linear(self.x[:, start:end], normed, matrix, rows, accumulate=True)
                backend.all_gather(self.x, columns, rows)

        self.replay = backend.record(body)

    def run(self, rounds=12):
        for number in range(rounds):
            set_chunks(self.batch, [(0, 0, (1, 64, 3, 33)[number % 4])])
            self.replay()
        return self.x


@pytest.mark.parametrize("num_threads", [2, 3, 8, 33])
def test_every_item_runs_once_and_in_order_however_many_threads_share_the_cores(num_threads):
    assert_same_bits(Chain(num_threads).run(40), Chain(1).run(40), f"{num_threads} threads")


def test_backends_run_side_by_side():
    with ThreadPoolExecutor(3) as threads:
        for result in threads.map(lambda count: Chain(count).run(), [2, 3, 4]):
            assert_same_bits(result, Chain(1).run(), "beside others")


class ThreadRank:
    capturable = False

    def __init__(self, rank, parts, barrier, shared_memory):
        self.shared_memory = shared_memory
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def all_gather(self, out, part):
        self._parts[self.rank] = part
        self._barrier.wait()
        out[:] = self._parts
        self._barrier.wait()


@pytest.mark.parametrize("shared_bytes", [None, 2048, 1 << 20], ids=["copies", "rounds", "a round"])
def test_recorded_gathers_of_uneven_empty_and_shared_ranges_give_the_bits_of_one_rank(shared_bytes):
    memory = shared_bytes and np.frombuffer(mmap.mmap(-1, shared_bytes), np.int32)
    columns = ((0, 100), (100, 100), (100, WIDTH), (0, 100))
    parts, barrier = [None] * 4, threading.Barrier(4, timeout=60)

    def run(rank):
        return Chain(1, 3, ThreadRank(rank, parts, barrier, memory), columns).run(4)

    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(run, range(4)):
            assert_same_bits(result, Chain(1, 3).run(4), "gathered")


def test_an_abort_ends_the_wait_for_a_rank_that_never_comes():
    memory = np.frombuffer(mmap.mmap(-1, 4096), np.int32)
    backend = CpuBackend("float32", num_threads=1, communicator=ThreadRank(0, [0, 0], None, memory))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(backend.all_gather, np.ones((1, 4), np.float32), [(0, 2), (2, 4)])
        processes.wait_until(memory.any)  # it has written its columns
        assert not waiting.done()
        memory[0] = 1
        assert "another rank has failed" in str(waiting.exception(timeout=60))


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


wait_until = partial(processes.wait_until, timeout=30)


def test_idle_helpers_sleep_and_closing_ends_them():
    before = thread_ids()
    chain = Chain(4)
    helpers = [psutil.Process(number) for number in thread_ids() - before]
    assert len(helpers) == 3
    chain.run()
    wait_until(lambda: all(helper.status() == psutil.STATUS_SLEEPING for helper in helpers))
    time.sleep(0.05)
    switches = [helper.num_ctx_switches() for helper in helpers]
    time.sleep(0.2)
    assert [helper.num_ctx_switches() for helper in helpers] == switches
    assert {helper.status() for helper in helpers} == {psutil.STATUS_SLEEPING}
    chain.backend.close()
    wait_until(lambda: thread_ids() <= before)


def test_a_helper_on_the_callers_cpu_moves_away_and_keeps_its_affinity():
    if not hasattr(os, "sched_getaffinity") or len(allowed := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Linux and two CPUs")
    before, cpu = thread_ids(), min(allowed)
    os.sched_setaffinity(0, {cpu})
    try:
        chain = Chain(2)
        (helper,) = thread_ids() - before
        chain.run()
        assert (psutil.Process(helper).cpu_num(), os.sched_getaffinity(helper)) == (cpu, {cpu})
        os.sched_setaffinity(helper, allowed)

        def has_moved():
            chain.run(4)
            return psutil.Process(helper).cpu_num() != cpu

        wait_until(has_moved)
        wait_until(lambda: os.sched_getaffinity(helper) == allowed)
        assert os.sched_getaffinity(0) == {cpu}
    finally:
        os.sched_setaffinity(0, allowed)


def test_python_runs_during_a_program_but_cannot_use_the_same_backend():
    chain, refusals = Chain(1, layers=400), []

    def use(work):
        deadline = time.monotonic() + 30
        while not refusals and time.monotonic() < deadline:
            try:
                work()
            except ValueError as error:
                refusals.append(str(error))

    set_chunks(chain.batch, [(0, 0, 8)])
    other = threading.Thread(target=use, args=[chain.replay])
    other.start()
    use(chain.replay)
    other.join()
    assert refusals[0] == "a CPU backend cannot be used by two threads at once"


def test_a_forked_child_is_refused_and_can_close_without_harm():
    chain = Chain(3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        status = 1
        try:
            chain.replay()
        except ValueError as error:
            chain.backend.close()
            status = 0 if "after a fork" in str(error) else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(chain.run(), Chain(1).run(), "after a fork")


def test_the_kv_pool_and_tables_cost_memory_only_as_they_are_used():
    backend, heads = CpuBackend("bfloat16", num_threads=1), Attention(3, 3, 64, 1.0)
    block_bytes, used = backend.kv_block_bytes(30, 16, heads), 64
    qkv, batch = normal(0, 16 * used, 576), Device(backend).batch([(0, 0, 16 * used)])
    before = psutil.Process().memory_info().rss
    caches, table = backend.kv_caches(30, 8192, 16, heads), backend.zeros((256, 2**19), "int32")
    table[:, :used] = ints(range(used))
    for cache in caches:
        backend.store_kv(qkv, cache, table, batch, heads)
    grown = psutil.Process().memory_info().rss - before
    assert 0.9 * used * block_bytes < grown < 1.5 * used * block_bytes


def test_a_profile_names_the_ops_that_ran_within_it():
    chain = Chain(2)
    with chain.backend.profile() as seconds:
        start = time.perf_counter()
        chain.run()
        whole = time.perf_counter() - start
    assert sorted(seconds) == ["linear", "norm"]
    assert 0 < sum(seconds.values()) < whole


@pytest.mark.slow
def test_the_probes_give_rates_that_a_cpu_could_have():
    backend = CpuBackend("bfloat16", num_threads=1)
    assert 1e8 < backend.measure_bandwidth() < 1e12
    assert 1e7 < backend.measure_multiply_peak() < 2e12
    assert 1e7 < backend.measure_integer_peak() < 4e12
