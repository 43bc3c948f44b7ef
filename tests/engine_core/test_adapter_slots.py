"""Scheduling with more adapters in use than there are slots."""

from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.engine_core.core import serve
from samebit.engine_core.protocol import Abort, Add, CoreConfig, SetAdapters
from samebit.workers.protocol import NO_ADAPTER, Adapter, WorkerConfig
from tests.engine_core.fakes import FakeExecutor, ScriptedLink
from tests.engine_core.test_scheduler import request, true_output

NAMES = [None, "1", "2", "3"]  # a prompt starts with its adapter's place in this list


class Checking(FakeExecutor):
    """Each entry of each step must find its own adapter in its slot."""

    def __init__(self, num_slots, **options):
        super().__init__(**options)
        self.num_slots, self.held, self.num_writes = num_slots, {NO_ADAPTER: None}, 0

    def submit(self, step):
        super().submit(step)
        assert set(step.adapter_writes) <= set(range(self.num_slots))
        self.held |= {slot: adapter.digest for slot, adapter in step.adapter_writes.items()}
        self.num_writes += len(step.adapter_writes)
        for admit in map(self._admits.get, step.slots):
            assert self.held[admit.adapter_slot] == NAMES[admit.token_ids[0]]

    def run(self, turns):
        link = ScriptedLink([[SetAdapters([Adapter(name, {}) for name in NAMES[1:]], [])], *turns])
        serve(CoreConfig(worker=WorkerConfig(model="fake", max_loras=self.num_slots)), link, self)
        return link


def adapted(request_id, adapter, max_tokens=4, length=3):
    return request(request_id, [adapter] * length, max_tokens, adapter=NAMES[adapter])


_ARRIVALS = st.tuples(st.integers(0, 3), st.integers(1, 8), st.integers(1, 8), st.integers(0, 4))


@settings(max_examples=60)
@given(st.lists(_ARRIVALS, min_size=4, max_size=14), st.integers(1, 2), st.integers(1, 2))
def test_every_request_ends_under_its_own_adapter(arrivals, num_slots, depth):
    turns, kept = [[]], {}
    for index, (*fields, then) in enumerate(arrivals):
        kept[index] = adapted(index, *fields)
        turns[-1].append(Add([kept[index]]))
        if then == 4 and kept.pop(index - 2, None):
            turns[-1].append(Abort([index - 2]))
        turns += [[] for _ in range(then % 3)]
    link = Checking(num_slots, depth=depth, blocks=5).run(turns)
    for index, each in kept.items():
        assert link.tokens(index) == true_output(each.prompt_token_ids, each.max_tokens)


def test_a_slot_opens_again_when_the_request_that_closed_it_is_aborted():
    turns = [[Add([adapted(0, 1, 40)])], [Add([adapted(1, 2)])], [Add([adapted(2, 1)])]]
    link = Checking(1).run([*turns, [Abort([1])], [Add([adapted(3, 1)])]])
    assert [update.id for update in link.updates if update.finish_reason] == [2, 3, 0]


def test_a_request_takes_no_slot_before_its_turn():
    requests = [adapted(0, 1), adapted(1, 2), *(adapted(i, 0) for i in range(2, 20))]
    link = Checking(1, seqs=2).run([[Add([*requests, adapted(20, 1)])]])
    assert [update.id for update in link.updates if update.finish_reason].index(1) < 4


def test_requests_that_alternate_adapters_still_run_in_batches():
    executor = Checking(1, seqs=8, budget=64)
    executor.run([[Add([adapted(i, 1 + i % 2) for i in range(16)])]])
    assert (len(executor.steps), executor.num_writes) == (8, 2)


def test_a_stream_of_requests_for_loaded_adapters_starves_no_other_and_stops_for_one_slot_alone():
    turns = [[Add([adapted(3 * i + k, k) for k in range(3)])] for i in range(30)]
    turns[5] = [Add([adapted(15, 3)])]
    executor = Checking(2, seqs=16, budget=64)
    executor.run(turns)
    firsts = [{admit.token_ids[0] for admit in step.admits} for step in executor.steps]
    admitted = next(index for index, adapters in enumerate(firsts) if 3 in adapters)
    assert admitted < 10
    assert all(len(adapters) >= 2 for adapters in firsts[6 : admitted + 1])
