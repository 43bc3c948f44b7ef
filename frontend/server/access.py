"""Who may call which route.

A key proves that the operator meant its holder. Where no key is asked for, reaching the port is
the proof. A browser reaches it on behalf of any web page, so such a request must also show that no
foreign page sent it: by its Origin, and by its Host, as a page can point its own name at this
machine.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from starlette.datastructures import Headers

from samebit.frontend.protocols.errors import ApiError

NO_ADMIN_KEY = "none"

_PORT = re.compile(r":\d*$")


@dataclass(frozen=True, kw_only=True)
class Access:
    api_keys: Sequence[str] = ()
    admin_key: str | None = None  # None: the API key's holder is the operator
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()  # besides localhost and addresses
    checks_host: bool = True

    def admit(self, headers: Headers, *, is_control: bool, changes_server: bool) -> int | None:
        """Refuses a request, or returns its client's number. None stands for everyone."""
        client = self._find_key(headers)
        is_admin = client == len(self.api_keys)
        if is_control and self.admin_key == NO_ADMIN_KEY:
            needs_key = False
        elif changes_server and self.admin_key:
            needs_key = True
            if client is not None and not is_admin:
                message = "this route changes the server, and takes only the key of --admin-key"
                raise ApiError(message, status=403, code="admin_key_required")
        else:
            needs_key = bool(self.api_keys)
        if client is None and needs_key:
            raise ApiError(
                f"a valid {'admin' if changes_server and self.admin_key else 'API'} key is "
                "required, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                status=401,
                code="invalid_api_key",
            )
        if client is None:
            self._refuse_foreign_pages(headers)
        return client if self.api_keys else None

    def check_may_watch(self, client: int | None) -> None:
        """Refuses one of several clients the metrics, which show when and how much others send."""
        is_one_of_several = len(self.api_keys) > 1 and client != len(self.api_keys)
        if is_one_of_several and self.admin_key != NO_ADMIN_KEY:
            message = "with several API keys, the metrics take only the key of --admin-key"
            raise ApiError(message, status=403, code="admin_key_required")

    @cached_property
    def _digests(self) -> list[bytes]:
        admin = [self.admin_key] if self.admin_key and self.admin_key != NO_ADMIN_KEY else []
        return [hashlib.sha256(key.encode()).digest() for key in (*self.api_keys, *admin)]

    def _find_key(self, headers: Headers) -> int | None:
        """Returns the place of the request's key among the API keys and then the admin's."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        # Digests have one length, so the time taken tells nothing of a key, not even its length.
        digests = [hashlib.sha256(key.strip().encode("latin-1")).digest() for key in given]
        places = [
            place
            for place, known in enumerate(self._digests)
            for digest in digests
            if hmac.compare_digest(digest, known)
        ]
        return max(places, default=None)

    def _refuse_foreign_pages(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _PORT.sub("", host)
        is_ours = self._is_our_name(name.removesuffix("."))
        if self.checks_host and not is_ours:
            raise ApiError(
                f"this server takes no request for the host {name!r} without a key; "
                "add that name to --allowed-hosts",
                status=403,
                code="host_not_allowed",
            )
        own = (f"http://{host}", f"https://{host}") if is_ours else ()
        if origin is not None and {"*", origin.lower()}.isdisjoint((*self.allowed_origins, *own)):
            raise ApiError(
                f"this server takes no request from a page of {origin!r} without a key; "
                "add that origin to --allowed-origins",
                status=403,
                code="origin_not_allowed",
            )

    def _is_our_name(self, name: str) -> bool:
        """No page can point localhost or an address elsewhere, so they need no listing."""
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            is_listed = not {"*", name}.isdisjoint(self.allowed_hosts)
            return is_listed or name.rpartition(".")[2] == "localhost"
        return True
