"""Who may use the page. Loopback keeps out other machines, but neither other sites nor this machine's other users."""

import os
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# Any port, since a tunnel may give the page another.
_OWN_NAME = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_CONNECTIONS = Path("/proc/net/tcp")
_ESTABLISHED = "01"


def is_from_the_page(headers: Mapping[str, str]) -> bool:
    """Tell whether a request names this machine, and was made by the page itself or from the address bar.

    The check of the name defeats a site that points its own name at 127.0.0.1.
    """
    host = headers.get("host", "")
    is_own_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
    is_own_site = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    return bool(_OWN_NAME.fullmatch(host)) and is_own_origin and is_own_site


def is_own_connection(client: tuple[str, int], port: int) -> bool:
    """Tell whether the other end of a connection to `port` belongs to this user. Only Linux says so."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{at:04X}" for host, at in (client, (HOST, port))
    ]
    with suppress(OSError), _CONNECTIONS.open() as lines:
        return any(line[1:4] == [*ends, _ESTABLISHED] and int(line[7]) == os.getuid() for line in map(str.split, lines))
    return False
