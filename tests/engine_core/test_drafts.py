import random

from samebit.engine_core.drafts import NgramDrafter
from samebit.engine_core.protocol import Speculation

SETTINGS = Speculation(max_draft_tokens=4, min_ngram=2, max_ngram=8, least_chance=0.5)
TEXT = list(range(100, 120))


class Guesser:
    """A drafter with the list of tokens that it follows."""

    def __init__(self, token_ids, least_gain=0):
        self.token_ids = list(token_ids)
        self.drafter = NgramDrafter(SETTINGS, self.token_ids, least_gain)

    def after(self, token_ids=(), limit=9, break_even=0.0):
        for token in token_ids:
            self.token_ids.append(token)
            self.drafter.observe([token], 0)
        return self.drafter.propose(limit, break_even)


def test_the_longest_match_wins_over_the_latest():
    assert Guesser([*TEXT, *TEXT[3:8], 7, *TEXT[:8]]).after() == TEXT[8:12]


def test_a_loop_is_continued_and_a_new_token_gives_no_draft():
    assert Guesser([0xD800, 150_000] * 6).after(limit=3) == [0xD800, 150_000, 0xD800]
    assert Guesser(TEXT).after() == []


def test_drafts_begin_and_grow_as_a_copy_goes_on_and_end_with_it():
    guesser = Guesser(TEXT)
    assert [len(guesser.after([token])) for token in TEXT[:9]] == [0, 0, 0, 1, 1, 2, 3, 4, 4]
    assert guesser.after([7]) == []


def test_a_busy_engine_or_a_step_in_flight_takes_likelier_drafts():
    assert Guesser(TEXT + TEXT[:8]).after(break_even=0.8) == TEXT[8:9]
    assert Guesser(TEXT + TEXT[:5], least_gain=1).after() == []
    assert Guesser(TEXT + TEXT[:8], least_gain=1).after() == TEXT[8:12]


def test_drafts_back_off_where_long_matches_are_accidents():
    guesser, generator = Guesser([0]), random.Random(0)
    num_drafts = [len(guesser.after([generator.randrange(4)])) for _ in range(3000)]
    assert sum(num_drafts[:1000]) > 0
    assert sum(num_drafts[1000:]) < 0.02 * 2000


def test_a_long_history_is_searched_less_often_and_a_copy_is_still_found():
    guesser = Guesser(range(40_000))
    assert guesser.after(range(5000, 5005)) == []
    assert guesser.after(range(5005, 5020)) == [5020, 5021, 5022, 5023]
