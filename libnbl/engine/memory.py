"""How much memory a run on this machine may take."""

import math
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from libnbl.machine import release_memory

# For what the driver starts beside the work, such as tracking, and for the allocator's slack.
_RESERVE, _USABLE_SHARE = 250_000_000, 0.9
# Files with a container's limit and what it holds now, and the entry of `memory.stat` for the cache that it may drop.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def held_now() -> int:
    """Give the resident bytes of this process, after handing freed memory back to the system."""
    release_memory()
    return psutil.Process().memory_info().rss


def ceiling(cap: int | None) -> int:
    """Give the most that this process may hold: the `cap`, or what it has and the machine can add if that is less."""
    most = held_now() + _available()
    return min(most, cap or most)


def room_under(most: int) -> int:
    """Give the bytes that work may add to what this process holds now, if it is to stay under `most`."""
    return max(1, int(_USABLE_SHARE * (most - held_now() - _RESERVE)))


def cap_for(room: int) -> str:
    """Give a `--memory` that leaves this much room, rounded up since a process never holds quite the same twice."""
    return f"{math.ceil((held_now() + _RESERVE + room / _USABLE_SHARE) / 1e8 + 0.5) * 100}M"


def address_limit() -> int | None:
    """Give the limit of `ulimit -v`, if there is one."""
    if sys.platform != "linux":
        return None
    limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
    return None if limit == psutil.RLIM_INFINITY else limit


def _available() -> int:
    limits = [psutil.virtual_memory().available]
    if addresses := address_limit():
        limits.append(addresses - psutil.Process().memory_info().vms)
    for folder, limit, used, cache in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # There is no such container, or its limit is "max".
            most, held, statistics = (Path(folder, name).read_text() for name in (limit, used, "memory.stat"))
            limits.append(int(most) - int(held) + int(dict(map(str.split, statistics.splitlines()))[cache]))
    return min(limits)


def in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"
