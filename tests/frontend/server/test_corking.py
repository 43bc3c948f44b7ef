"""Small writes wait for the loop's next turn, and none is lost or reordered."""

import asyncio
from unittest.mock import Mock, call

from samebit.frontend.server.corking import Cork, CorkedTransport


def calls_after(use, is_closing=False):
    """Returns what the transport was asked at once, and what a turn of the loop added."""

    async def run():
        transport = Mock(["write", "close"])
        transport.is_closing = lambda: is_closing
        use(CorkedTransport(transport, Cork()))
        at_once = list(transport.mock_calls)
        await asyncio.sleep(0)
        return at_once, transport.mock_calls[len(at_once) :]

    return asyncio.run(run())


def test_small_writes_become_one():
    assert calls_after(lambda t: (t.write(b"a"), t.write(b"b"))) == ([], [call.write(b"ab")])


def test_a_large_write_goes_out_at_once_so_that_a_slow_client_stops_it():
    large = bytes(1 << 16)
    calls = calls_after(lambda t: (t.write(b"a"), t.write(large), t.write(b"z")))
    assert calls == ([call.write(b"a" + large)], [call.write(b"z")])


def test_a_chunk_is_framed_and_an_empty_one_does_not_end_the_body():
    calls = calls_after(lambda t: (t.write_chunk(b""), t.write_chunk(b"a" * 17)))
    assert calls == ([], [call.write(b"11\r\n" + b"a" * 17 + b"\r\n")])


def test_closing_writes_first():
    calls = calls_after(lambda t: (t.write(b"a"), t.close()))
    assert calls == ([call.write(b"a"), call.close()], [])


def test_nothing_is_written_to_a_connection_that_was_lost_meanwhile():
    assert calls_after(lambda t: t.write(b"a"), is_closing=True) == ([], [])
