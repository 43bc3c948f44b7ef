"""Gets the bytes that an image's URL names. Only a `data:` URL needs no flag of the engine's."""

import base64
import string
import time
from collections.abc import Collection
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener, url2pathname

from samebit import __version__
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.images.files import check_size

_FETCH_SECONDS = 20
_BLOCK_BYTES = 1 << 16


class OutOfReach(ValueError):
    """The URL may well name an image, but this engine may not or cannot get it."""


def read_url(url: str, args: EngineArgs) -> bytes:
    """A ValueError says what is wrong, as a predicate."""
    match url[:6].partition(":")[0].lower():
        case "data":
            return _decode(url, args)
        case "http" | "https":
            return _fetch(url, args)
        case "file":
            return _read_file(url, args)
    raise ValueError("must be a URL that starts with data:, http:, https: or file:")


def _decode(url: str, args: EngineArgs) -> bytes:
    header, comma, _ = url[:256].partition(",")
    if not (comma and header.endswith(";base64")):
        raise ValueError("must have the form data:image/png;base64,... if it is a data: URL")
    check_size((len(url) - len(header) - 1 - url[-2:].count("=")) * 3 // 4, args.limits)
    try:
        return base64.b64decode(url[len(header) + 1 :])
    except ValueError as error:
        raise ValueError(f"is not valid base64: {error}") from None


def _read_file(url: str, args: EngineArgs) -> bytes:
    if not args.allowed_local_media_path:
        raise OutOfReach("names a file, which needs allowed_local_media_path; send a data: URL")
    parts = urlsplit(url)
    try:
        path = Path(url2pathname(parts.path)).resolve()  # so no link or ".." leads out
        is_inside = path.is_relative_to(Path(args.allowed_local_media_path).expanduser().resolve())
        if parts.netloc not in ("", "localhost") or not is_inside:
            raise OutOfReach("names a file outside allowed_local_media_path")
        if not path.is_file():
            raise OutOfReach("names a file that does not exist")
        check_size(path.stat().st_size, args.limits)
        return path.read_bytes()
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        raise OutOfReach(f"cannot be read: {type(error).__name__}") from None


def _check_host(url: str, allowed: Collection[str], verb: str) -> None:
    """An entry allows a host on any port, or with `host:port` on that one."""
    parts = urlsplit(url)
    names = {parts.hostname, parts.netloc.lower()}
    is_plain = parts.scheme in ("http", "https") and "@" not in parts.netloc
    if not is_plain or names.isdisjoint(each.lower() for each in allowed):
        raise OutOfReach(
            f"{verb} {parts.netloc!r:.100}, which is not in allowed_media_domains; send a data: URL"
        )


class _WithinAllowedHosts(HTTPRedirectHandler):
    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = allowed

    def redirect_request(self, req: Request, fp: Any, *rest: Any) -> Request | None:
        fp.close()  # or its body would be read, however long
        _check_host(rest[-1], self._allowed, "is redirected to")
        return super().redirect_request(req, fp, *rest)


def _fetch(url: str, args: EngineArgs) -> bytes:
    allowed = args.allowed_media_domains or ()
    _check_host(url, allowed, "is at")
    url = quote(url, safe=string.punctuation)  # as a browser does with spaces and other scripts
    request = Request(url, headers={"User-Agent": f"samebit/{__version__}"})
    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    try:
        opener = build_opener(_WithinAllowedHosts(allowed))
        with opener.open(request, timeout=_FETCH_SECONDS) as response:
            while block := response.read1(_BLOCK_BYTES):
                data += block
                check_size(len(data), args.limits)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {_FETCH_SECONDS} seconds")
    except (OSError, HTTPException) as error:
        raise OutOfReach(f"could not be fetched: {error}") from None
    return bytes(data)
