"""The lines of a batch's output and of a server's record. Every version must open for ever."""

import json
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw, Struct

from samebit.frontend.api.setup import Setup
from samebit.frontend.exactness.records import NewerFormatError

# Raise these only where an older reader would misread a line. It passes over fields that it lacks.
FORMAT_VERSION = 2
HEADER_VERSION = 1
DISCONNECTED = 499  # the status of a request whose client went away, as in nginx's logs


class Header(Struct, kw_only=True):
    """Opens a server's record, and again after each restart. It describes the lines below it."""

    samebit_server_record: int
    release: str
    fingerprint: str  # at the start; each line names its own
    system_fingerprint: str
    arithmetic: str
    started: int
    setup: Setup


class Request(Struct, omit_defaults=True):
    url: str
    body: Raw = Raw(b"null")
    unparsed: bytes | None = None  # in place of `body`, if the server did not read it as JSON

    def digest(self, custom_id: str | None) -> str:
        body = msgspec.json.decode(self.body) if self.unparsed is None else self.unparsed.hex()
        return digest_of([custom_id, self.url, body])


class Response(Struct):
    status_code: int
    request_id: str
    body: Any


class Failure(Struct):
    code: str
    message: str


class Provenance(Struct, omit_defaults=True):
    format_version: int
    request_sha256: str  # ties the result to its request, wherever an input line moves
    fingerprint: str  # the engine's, with the line's adapter
    release: str | None = None  # of Samebit; the first results name none
    system_fingerprint: str | None = None  # from version 2: also covers the template and defaults
    arithmetic: str | None = None  # as in a record
    created: int | None = None  # from version 2: a template may write the date
    time_zone: tuple[int, str] | None = None  # at that time: its seconds east of UTC, and its name
    setup: Setup | None = None  # in a server's record, only the adapter
    settings_sha256: str | None = None  # of the run that gave an error
    seeds: list[int] = []  # of a generation that failed, for each prompt
    records: list[dict[str, Any]] = []  # a generation's outputs, one for each prompt


class Result(Struct, kw_only=True, omit_defaults=True):
    id: str
    custom_id: str | None  # None if the input line has no usable one
    request: Request | None = None  # in a server's record; a batch has its input file
    response: Response | None
    error: Failure | None
    samebit: Provenance

    @property
    def reply(self) -> dict[str, Any] | None:
        """The body of the response, if that is an answer."""
        body = self.response.body if self.response and self.response.status_code == 200 else None
        return body if isinstance(body, dict) else None


class _Version(Struct):
    format_version: int


class _Versioned(Struct):
    samebit: _Version


class _VersionedHeader(Struct):
    samebit_server_record: int


def parse_result(text: str) -> Result:
    version = msgspec.json.decode(text, type=_Versioned).samebit.format_version
    if version > FORMAT_VERSION:
        raise NewerFormatError("result", version, FORMAT_VERSION)
    return msgspec.json.decode(text, type=Result)


def parse_header(text: str) -> Header:
    version = msgspec.json.decode(text, type=_VersionedHeader).samebit_server_record
    if version > HEADER_VERSION:
        raise NewerFormatError("server's record", version, HEADER_VERSION)
    return msgspec.json.decode(text, type=Header)


def digest_of(value: object) -> str:
    """Returns a JSON value's hash. Results store these, so the encoding can never change."""
    return sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()
