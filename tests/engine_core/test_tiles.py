"""The scheduling of a tower's work, against a worker that only keeps the books."""

import random

import pytest

from samebit.engine_core.protocol import Choice, CoreRequest
from samebit.engine_core.scheduler import Scheduler, SchedulerConfig
from samebit.engine_core.sequence import Sequence
from samebit.workers.protocol import KVPool, StepResult, Tile

BLOCK_SIZE, PATCHES_PER_TOKEN = 4, 4


def sequence(id, *parts, max_tokens=3, sees_ahead=False):
    """A part is a number of text tokens, or a tile's name and its tokens."""
    length, tiles = 0, []
    for part in parts:
        if isinstance(part, tuple):
            name, part = part
            patches = PATCHES_PER_TOKEN * part
            digest, runs = f"{name} {part}".encode(), ((length, part),)
            tiles.append(Tile(digest, 1, 1, patches, runs, b"rgb", sees_ahead))
        length += part
    request = CoreRequest(
        choices=[Choice(id)], prompt_token_ids=[1] * length, max_tokens=max_tokens, tiles=tiles
    )
    return Sequence(request, request.choices[0], b"root", BLOCK_SIZE)


class Books:
    def __init__(self, budget, room, blocks=200, **config):
        pools = (KVPool(None, blocks), KVPool(6, min(blocks, 30)))
        sizes = dict(max_num_seqs=8, max_num_batched_tokens=budget, block_size=BLOCK_SIZE)
        config = SchedulerConfig(**sizes, kv_pools=pools, cached_image_tokens=room, **config)
        self.scheduler, self.budget, self.room = Scheduler(config), budget, room
        self.tiles, self.done, self.by_slot, self.under_way = {}, {}, {}, None

    def step(self):
        """Runs a step, checks it, and returns the ids that got a token."""
        plan = self.scheduler.schedule()
        step = plan.to_step()
        self.by_slot |= {admit.slot: admit.tiles for admit in step.admits}
        for digest in step.dropped_tiles:
            del self.tiles[digest], self.done[digest]
        for work in step.tower_work:
            digest = work.tile.digest
            assert work.start == self.done.get(digest, 0) < work.stop
            assert bool(work.tile.pixels) == (work.start == 0)
            assert not work.start or digest == self.under_way
            self.tiles[digest], self.done[digest], self.under_way = work.tile, work.stop, digest
        assert sum(work.stop - work.start for work in step.tower_work) <= self.budget
        assert sum(tile.num_tokens for tile in self.tiles.values()) <= self.room
        for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True):
            assert count > 0
            for tile in self.by_slot[slot]:
                if any(tile.runs_within(start, start + count)):
                    assert self.done[tile.digest] == tile.num_patches
                    assert not tile.sees_ahead or tile.stop <= start + count
        self.num_rows = sum(step.counts)
        result = StepResult(step_id=step.step_id, token_ids=[[2] * n for n in step.num_samples])
        return [update.id for _, update in self.scheduler.confirm(plan, result) if update.token_ids]


def test_a_stream_gets_a_token_in_each_step_and_a_tile_takes_several():
    books = Books(budget=16, room=100)
    books.scheduler.add(sequence(0, 2, max_tokens=100))
    books.scheduler.add(sequence(1, 1, ("a", 12), ("b", 12), 1, max_tokens=1))
    steps = []
    while not steps or 1 not in steps[-1]:
        steps.append(books.step())
    assert len(steps) >= 2 * 12 * PATCHES_PER_TOKEN / 16
    assert all(0 in ids for ids in steps)


def test_text_passes_the_requests_that_wait_for_the_tower():
    books = Books(budget=16, room=100)
    for id in range(3):
        books.scheduler.add(sequence(id, (id, 30), 1))
    books.scheduler.add(sequence(3, 5))
    assert books.step() == [3]


def test_choices_of_one_prompt_read_its_tiles_and_its_text_once():
    books, num_rows = Books(budget=16, room=100), 0
    for id in range(4):
        books.scheduler.add(sequence(id, 3, ("a", 20), ("b", 20), 2, max_tokens=1))
    while books.scheduler.num_open:
        books.step()
        num_rows += books.num_rows
    assert books.scheduler.stats().image_tiles == 2
    assert num_rows <= 45 + 3 * BLOCK_SIZE


def test_an_image_that_needs_most_of_a_step_is_not_passed_for_ever():
    books, id = Books(budget=16, room=100), 1
    books.scheduler.add(sequence(0, 1, ("a", 15), 1, max_tokens=1, sees_ahead=True))
    while 0 not in books.step():
        books.scheduler.add(sequence(id := id + 1, 3))
        assert id < 20


@pytest.mark.parametrize("sees_ahead", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_all_requests_end_whatever_the_room_and_the_aborts(seed, sees_ahead):
    choose = random.Random(seed)
    room, caching = choose.choice([9, 20, 100]), choose.random() < 0.7
    budget = choose.choice([9, 12, 64] if sees_ahead else [1, 5, 64])
    books = Books(budget, room, choose.choice([12, 200]), enable_prefix_caching=caching)
    parts = [*range(1, 5), *((name, size) for name in "abc" for size in (1, 4, 9))]
    waiting = [sequence(id, *choose.choices(parts, k=4), sees_ahead=sees_ahead) for id in range(12)]
    for _ in range(3000):
        if waiting and (choose.random() < 0.3 or not books.scheduler.num_open):
            books.scheduler.add(waiting.pop())
        if not books.scheduler.num_open:
            return
        books.step()
        if choose.random() < 0.03:
            books.scheduler.remove(choose.randrange(12))
        if choose.random() < 0.03:
            books.scheduler.forget_cached()
    raise AssertionError("some request never ended")
