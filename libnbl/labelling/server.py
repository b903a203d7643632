"""Serves the labelling page until Ctrl-C."""

import secrets
import socket
import sys
from contextlib import suppress
from typing import Any

import uvicorn
from threadpoolctl import threadpool_limits

from libnbl.api import labelling_session
from libnbl.errors import InputError, printable
from libnbl.labelling.access import HOST
from libnbl.labelling.app import make_app

_USUAL_PORT = 8750
_SECONDS_PER_TURN = 2e-4


def serve(images: str, port: int | None, **options: Any) -> None:
    """The `options` are those of `labelling_session`."""
    # A batch is chosen while the error is being estimated. So each gets one core for its products, and neither holds
    # Python's lock for the usual 5 ms each time that the other comes back from NumPy.
    sys.setswitchinterval(_SECONDS_PER_TURN)
    with _listen(port) as listener, threadpool_limits(1, "blas"), labelling_session(images, **options) as session:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply would wait 40 ms for an ACK.
        port, secret = listener.getsockname()[1], secrets.token_urlsafe(16)
        app = make_app(session, secret, port)
        config = uvicorn.Config(app, log_level="warning", proxy_headers=False, ws="none", lifespan="off")
        print(printable(f"Each label is saved at once to {session.collection.file.path}. Stop with Ctrl-C."))
        print(f"Open http://{HOST}:{port}/{secret}/", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
    print(printable(f"To study the labels: {session.collection.run_command}"))


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, _USUAL_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return socket.create_server((HOST, 0))
        raise InputError(f"cannot listen on port {port} ({error}); choose another, or leave out --port") from error
