from concurrent.futures import ThreadPoolExecutor
from threading import BrokenBarrierError

import numpy as np
import psutil
import pytest
import torch

from samebit.workers.communicators import (
    LOOPBACK,
    ThreadCommunicator,
    ThreadGroup,
    connect_processes,
    file_store,
    host_tcp_store,
    join_tcp_store,
)

SIZE = 3
WIDTHS = (5, 0, 1, 70_001, 5)


def part_of(rank, round_, width):
    return np.random.default_rng([rank, round_]).integers(256, size=width, dtype=np.uint8)


def check_gathers(connect, wrap):
    def run(rank):
        communicator = connect(rank)
        for round_, width in enumerate(WIDTHS):
            out, part = np.zeros((SIZE, width), np.uint8), part_of(rank, round_, width)
            communicator.all_gather(wrap(out), wrap(part))
            part[:] = 0  # a rank may reuse its part as soon as the call returns
            expected = [part_of(other, round_, width) for other in range(SIZE)]
            assert out.tobytes() == np.stack(expected).tobytes()
        return communicator

    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(run, range(SIZE)))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_threads_gather_every_part(wrap):
    group = ThreadGroup(SIZE)
    check_gathers(lambda rank: ThreadCommunicator(group, rank), wrap)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_gloo_gathers_every_part(wrap, tmp_path):
    path = str(tmp_path / "store")
    check_gathers(lambda rank: connect_processes(file_store(path, SIZE), rank, SIZE, None), wrap)


def test_a_tcp_store_and_gloo_listen_only_at_the_given_address():
    def listeners():
        connections = psutil.Process().net_connections()
        return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}

    def connect(rank):
        own = join_tcp_store(LOOPBACK, port) if rank else store
        return connect_processes(own, rank, SIZE, None, LOOPBACK)

    before = listeners()
    store, port = host_tcp_store(LOOPBACK)
    communicators = check_gathers(connect, np.asarray)
    opened = listeners() - before
    assert len(opened) == 1 + len(communicators)
    assert {address.ip for address in opened} == {LOOPBACK}


def test_an_aborted_group_frees_a_waiting_thread():
    group = ThreadGroup(2)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(group.all_gather, 0, np.zeros((2, 1), "u1"), np.zeros(1, "u1"))
        group.abort()
        assert isinstance(waiting.exception(timeout=30), BrokenBarrierError)
