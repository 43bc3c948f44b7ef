from samebit.engine_core.drafts import NgramDrafter
from samebit.engine_core.protocol import Speculation

SETTINGS = Speculation(max_draft_tokens=4, min_ngram=1, max_ngram=3)


def propose(token_ids, limit=9):
    return NgramDrafter(SETTINGS, token_ids).propose(limit, break_even=0.0)


def test_the_longest_match_wins_over_the_latest():
    assert propose([1, 2, 3, 4, 5, 6, 9, 2, 7, 7, 1, 2]) == [3, 4, 5, 6]


def test_a_loop_is_continued_and_a_new_token_gives_no_draft():
    assert propose([0xD800, 150_000, 0xD800], limit=3) == [150_000, 0xD800, 150_000]
    assert propose([1, 2, 3]) == []


def test_draft_length_follows_acceptance_and_load():
    drafter = NgramDrafter(SETTINGS, [1, 2] * 4)
    assert drafter.propose(9, break_even=0.7) == []
    for _ in range(10):
        drafter.propose(0, break_even=0.7)
        drafter.observe([1, 2])
    assert drafter.propose(9, break_even=0.7) == [1, 2, 1, 2]
    for _ in range(20):
        (guess,) = drafter.propose(1, break_even=0.0)
        drafter.observe([3 - guess])
    assert drafter.propose(9, break_even=0.1) == []
