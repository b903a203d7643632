"""What this machine offers a process: cores, memory and a disk for scratch files."""

import ctypes
import os
import tempfile
from contextlib import suppress

import pyarrow as pa


def usable_cores() -> int:
    """Count the cores that this process is allowed to run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def scratch_folder() -> str:
    """Give TMPDIR, or else /var/tmp, since many systems keep /tmp in memory."""
    return "/var/tmp" if not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


def release_memory() -> None:
    """Hand freed tables back to the system. Arrow and NumPy would each keep their own, out of the other's reach."""
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError, TypeError):  # Only glibc has this.
        ctypes.CDLL(None).malloc_trim(0)
