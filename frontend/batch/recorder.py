"""Writes a server's record: a header at each start, and then a line for each request.

A line is in the file before its client has the whole reply. One that the disk refuses waits in
memory, and until it is written the server takes no request.
"""

import asyncio
import logging
import stat
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct

from samebit import __version__
from samebit.frontend.api.setup import Setup
from samebit.frontend.batch.output_file import OutputFile
from samebit.frontend.batch.receipt import Receipt
from samebit.frontend.batch.results import DISCONNECTED, HEADER_VERSION, Header, Request, Result
from samebit.frontend.protocols.errors import ApiError
from samebit.frontend.protocols.service import ReplyMeta, Service

logger = logging.getLogger(__name__)

_FILE_START = b'{"samebit_server_record":'
_OWNER_ONLY = 0o600
_BREAKS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")  # JSON has them only between its tokens


@contextmanager
def open_recorder(path: Path) -> Iterator["Recorder"]:
    """Opens a new record, or one to append to. Any other file is refused and left alone."""
    if path.exists() and not path.is_file():
        raise ValueError(f"--record takes a regular file, which {path} is not")
    with OutputFile(path, _OWNER_ONLY) as file:
        with path.open("rb") as earlier:
            if not _FILE_START.startswith(earlier.read(len(_FILE_START))):
                raise ValueError(f"{path} is not a record as a server wrote it; name another file")
        if stat.S_IMODE(path.stat().st_mode) & ~_OWNER_ONLY:
            path.chmod(_OWNER_ONLY)
        if file.mend_end():
            logger.warning("dropped the last line of %s, which was cut short", path)
        recorder = Recorder(file)
        try:
            yield recorder
        finally:
            recorder.close()


class Recorder:
    """One thread encodes and writes the lines, so a slow disk or a long line stalls no stream."""

    def __init__(self, file: OutputFile) -> None:
        self._file = file
        self._writer = ThreadPoolExecutor(1, "samebit-record")
        self._unwritten: deque[Result] = deque()
        self._is_failing = False

    def begin(self, service: Service) -> None:
        self._service = service
        header = Header(
            samebit_server_record=HEADER_VERSION,
            release=__version__,
            fingerprint=service.engine.fingerprint,
            system_fingerprint=service.fingerprint,
            arithmetic=service.engine.model_info.arithmetic,
            started=service.started,
            setup=service.setup,
        )
        self._file.append(header)
        logger.info("recording every request, with its prompt, in %s", self._file.path)

    async def check_room(self) -> None:
        """Tries again to write any lines that wait, and raises ApiError if they still do."""
        if self._is_failing:
            await self.write(None)

    async def open(self, url: str, body: bytes) -> "Recording":
        await self.check_room()
        return Recording(self, self._service, Request(url, unparsed=body))

    async def write(self, result: Result | None) -> None:
        """Raises ApiError if a line has to wait for room. Cancelling this loses no line."""
        written = asyncio.get_running_loop().run_in_executor(self._writer, self._append, result)
        if not await asyncio.shield(written):
            message = "the server cannot write its record, as on a full disk; try again later"
            raise ApiError(message, status=503, code="record_failed")

    def close(self) -> None:
        self._writer.shutdown()
        if not self._append(None):
            logger.error("%s lacks its last %d lines", self._file.path, len(self._unwritten))

    def _append(self, result: Result | None) -> bool:
        """Writes the lines that wait, and then this one. Returns whether all are written."""
        if result and result.request:
            result.samebit.request_sha256 = result.request.digest(result.custom_id)
            self._unwritten.append(result)
        while self._unwritten:
            line = self._unwritten.popleft()
            try:
                self._file.append(line)
            except OSError as error:
                self._unwritten.appendleft(line)
                if not self._is_failing:
                    logger.error("requests fail until the record can be written: %s", error)
                self._is_failing = True
                return False
        if self._is_failing:
            logger.info("the record is whole again")
        self._is_failing = False
        return True


class Recording(Receipt):
    """One request's line. Whichever way the request ends first is the one that is written."""

    def __init__(self, recorder: Recorder, service: Service, request: Request) -> None:
        super().__init__(service, ReplyMeta(uuid.uuid4().hex))
        self._recorder = recorder
        self._request: Request | None = request  # None once it is written

    def follow(self, fields: dict[str, Any], meta: ReplyMeta) -> ReplyMeta:
        """Notes that the body is JSON with these fields. Returns the `meta` to answer it with."""

        def on_output(index: int, output: Any) -> None:
            meta.on_output(index, output)
            self.watch(index, output)

        if (request := self._request) and request.unparsed is not None:
            line = request.unparsed.removeprefix(b"\xef\xbb\xbf").translate(_BREAKS_TO_SPACES)
            self._request = Request(request.url, Raw(line))
        self.meta, self.model = meta, fields.get("model")
        return replace(meta, on_output=on_output)

    async def finish(self, reply: Struct) -> None:
        """Raises ApiError if the line cannot be written, so that the reply is not sent."""
        await self._write(self.answered(reply))

    async def finish_stream(self) -> None:
        assert self.generation is not None
        await self.finish(await self.generation.unstreamed().render(self.outputs()))

    async def fail(self, error: ApiError) -> None:
        with suppress(ApiError):  # the client is told of the first error
            await self._write(self.failed(error))

    async def abandon(self) -> None:
        await self.fail(ApiError("the client went away", status=DISCONNECTED, code="disconnected"))

    async def _write(self, result: Result) -> None:
        if self._request:
            result.request, self._request, result.custom_id = self._request, None, result.id
            adapter = result.samebit.setup and result.samebit.setup.adapter
            result.samebit.setup = Setup(adapter=adapter) if adapter else None  # see the header
            await self._recorder.write(result)
