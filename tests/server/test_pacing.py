from contextlib import ExitStack

from samebit.frontend.server.pacing import Pacer


def test_the_pause_grows_with_the_open_streams_up_to_a_limit_and_ends_with_them():
    pacer, pauses = Pacer(), {}
    with ExitStack() as streams:
        for count in range(1, 1001):
            streams.enter_context(pacer.counting())
            pauses[count] = pacer.pause_seconds
    assert (pauses[1], pauses[11], pauses[1000]) == (0, 0.02, 0.1)
    assert pacer.pause_seconds == 0
