"""A batch's input file, and which of its lines have a result."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from samebit.frontend.api.limits import Limits
from samebit.frontend.batch.results import digest_of
from samebit.frontend.exactness.jsonl import Line, read_lines
from samebit.frontend.protocols.bodies import parse_json
from samebit.frontend.protocols.errors import ApiError


class BatchRequest(Struct, forbid_unknown_fields=True):
    custom_id: str
    url: str
    body: dict[str, Any]
    method: Literal["POST", "post"] = "POST"
    metadata: Any = None


class _Named(msgspec.Struct):
    model: str | None = None


class Entry(NamedTuple):
    number: int  # of its line
    digest: str
    custom_id: str | None
    url: str
    body: bytes
    problem: str | None  # why the line cannot be run

    @property
    def model(self) -> str | None:
        try:
            return msgspec.json.decode(self.body, type=_Named).model
        except (ValueError, RecursionError):  # such a request is refused, whatever it names
            return None


_COLUMNS = ", ".join(Entry._fields)


class InputFile:
    """Reads the input once, into a temporary database, so that its size costs no memory."""

    def __init__(self, path: Path, limits: Limits) -> None:
        self.path = path
        self._limits = limits
        self._db = sqlite3.connect("")  # a private file, which goes when the process does
        self._db.executescript(
            """CREATE TABLE entries (number INTEGER PRIMARY KEY, digest TEXT, custom_id TEXT UNIQUE,
                url TEXT, body BLOB, problem TEXT);
            CREATE INDEX by_digest ON entries (digest);
            CREATE TABLE done (number INTEGER PRIMARY KEY);"""
        )
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return int(next(self._execute("SELECT count(*) FROM entries"))[0])

    def find(self, custom_id: str | None) -> Entry | None:
        return next(self._select("custom_id = ?", custom_id), None)

    def check_off(self, digest: str) -> Entry | None:
        """Marks the open line with this digest as answered, and returns it if there is one."""
        entry = next(self._select("digest = ? AND number NOT IN done", digest), None)
        if entry:
            self._write("INSERT INTO done VALUES (?)", entry.number)
        return entry

    def reopen(self, number: int) -> None:
        self._write("DELETE FROM done WHERE number = ?", number)

    def missing(self) -> Iterator[Entry]:
        return self._select("number NOT IN done")

    def explain_stray(self, custom_id: str | None, digest: str) -> str:
        """Returns why a result answers no line that still lacks one."""
        entry = self.find(custom_id)
        if entry is None:
            return f"answers custom_id {custom_id!r}, which {self.path} does not hold"
        if entry.digest == digest:
            return f"answers custom_id {custom_id!r} a second time"
        return f"answers another request than {self.path} line {entry.number} now holds"

    def _execute(self, query: str, *values: object) -> Iterator[Any]:
        try:
            # `yield from` would close the cursor when a reader stops, even after `close`.
            for row in self._db.execute(query, values):  # noqa: UP028
                yield row
        except sqlite3.OperationalError as error:
            raise OSError(
                f"{self.path} cannot be copied to the temporary folder ({error}); free some room "
                "there, or point TMPDIR at a larger disk"
            ) from None

    def _write(self, query: str, *values: object) -> None:
        next(self._execute(query, *values), None)

    def _select(self, condition: str, *values: str | None) -> Iterator[Entry]:
        query = f"SELECT {_COLUMNS} FROM entries WHERE {condition} ORDER BY number"
        return map(Entry._make, self._execute(query, *values))

    def _load(self) -> None:
        for index, line in enumerate(read_lines(self.path, max_chars=self._limits.max_body_bytes)):
            if index == 0 and (line.text == "{" or line.text.startswith("[")):
                raise ValueError(
                    f"{self.path} line {line.number}: this looks like one JSON document, but a "
                    "batch file has one request a line; `jq -c` converts it"
                )
            self._write("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", *self._read(line))
        if not next(self._select("problem IS NULL"), None):
            first = next(self.missing(), None)
            cause = f"; line {first.number}: {first.problem}" if first else ""
            raise ValueError(f"{self.path} holds no request{cause}")

    def _read(self, line: Line) -> Entry:
        if line.error:
            return self._unusable(line, None, line.error)
        custom_id = None
        try:
            fields = parse_json(line.text.encode(), self._limits.max_json_depth)
            if isinstance(fields.get("custom_id"), str):
                custom_id = fields["custom_id"]
            json.loads(line.text, object_pairs_hook=_refuse_repeated_keys)
            request = msgspec.convert(fields, BatchRequest)
        except (ApiError, msgspec.ValidationError) as error:
            return self._unusable(line, custom_id, str(error))
        if earlier := self.find(custom_id):
            problem = f"custom_id {custom_id!r} is taken by line {earlier.number}"
            return self._unusable(line, None, problem)
        # Spacing and escapes do not change a request. The order of keys can, in a chat template.
        digest = digest_of([custom_id, request.url, request.body])
        body = msgspec.json.encode(request.body)
        return Entry(line.number, digest, custom_id, request.url, body, None)

    def _unusable(self, line: Line, custom_id: str | None, problem: str) -> Entry:
        # Readers key results by custom_id, so an error must not shadow an earlier line's answer.
        if self.find(custom_id):
            custom_id = None
        digest = digest_of([line.number, line.text])
        return Entry(line.number, digest, custom_id, "", b"", problem)


def _refuse_repeated_keys(pairs: list[tuple[str, object]]) -> None:
    keys = set()
    for key, _ in pairs:
        if key in keys:
            raise ApiError(f"an object has the key {key!r} twice; keep one")
        keys.add(key)
