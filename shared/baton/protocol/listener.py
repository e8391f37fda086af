"""Opens the port of a router or a worker."""

import errno
import socket

from baton.errors import SetupError
from baton.protocol.connection import join_address

BACKLOG = 4096


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """`flag` is the one that chose the port."""
    try:
        # A name such as localhost may have both kinds of address, and more clients reach IPv4.
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} is in use: choose another with {flag}.") from None
        reason = (error.strerror or "").partition(" (")[0]
        raise SetupError(
            f"Cannot listen on {join_address(host, port)} ({reason}): change --host or {flag}."
        ) from None
