"""Runs a function in a new Python process. Unlike `multiprocessing`, it never imports the main script."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection


@contextmanager
def in_child(serve: Callable[[Connection], None]) -> Iterator[Connection]:
    """Call `serve` in a child with one end of a connection, and yield the other. The block's end waits for the child.

    The child has a session of its own. So it misses the terminal's Ctrl-C, and must be ended through the connection.
    """
    ours, theirs = Pipe()
    program = (
        "import sys; sys.path[:] = sys.argv[1:]; from multiprocessing.connection import Connection; "
        f"from {serve.__module__} import {serve.__name__} as serve; serve(Connection({theirs.fileno()}))"
    )
    command = [sys.executable, "-c", program, *sys.path]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True) as child:
        theirs.close()
        try:
            yield ours
        finally:
            child.wait()  # After Ctrl-C, `Popen` itself would wait only for a moment.
