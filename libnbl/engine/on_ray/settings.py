"""The environment that makes a Ray node private and quiet, which by default it is not."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

# The command line sets this. Only then may Ray change the settings of this process.
OWNS_PROCESS = ContextVar("owns_process", default=False)
DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_task_oom_retries": "2",  # The default is for ever.
}
_NODE = {
    "RAY_AUTH_MODE": "token",
    # `ray start --head` posts one report even with reports off. Nothing can listen on port 0.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0",
    # Any free ports, so that two heads can share a host.
    "DASHBOARD_METRIC_PORT": "0",
    "AUTOSCALER_METRIC_PORT": "0",
}
# glibc would give each batch's activations back to the kernel, and fault them in again.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}
_REAL_HOME = "NBL_REAL_HOME"
_LONGEST_TEMP_ROOT = 26  # Ray's socket paths leave 39 bytes for its folder.


@contextmanager
def node_folder() -> Iterator[Path]:
    """A node's temporary folder, and the home that it starts in."""
    is_too_long = os.name == "posix" and len(tempfile.gettempdir()) > _LONGEST_TEMP_ROOT  # Windows uses TCP instead.
    root = "/tmp" if is_too_long else None
    with tempfile.TemporaryDirectory(prefix="nbl-", dir=root, ignore_cleanup_errors=True) as folder:
        # A Ray head asks the clouds' metadata addresses who it is, unless its home has this file.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        yield Path(folder)


def node_settings(folder: Path, token: Path, *, loopback: bool) -> dict[str, str]:
    """Set these before Ray is imported. The node's tasks and jobs call `restore_home`."""
    return {
        **DRIVER,
        **_NODE,
        **ALLOCATOR,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(not loopback)),  # Despite its name, on Linux too.
        "RAY_AUTH_TOKEN_PATH": str(token),
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        _REAL_HOME: str(Path.home()),
    }


def restore_home() -> None:
    """Gives this process the user's caches and credentials back."""
    if home := os.environ.pop(_REAL_HOME, None):
        os.environ["HOME"] = home


def ensure_token(path: Path) -> Path:
    """Write a new token, readable by its owner alone, unless the file has one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        path.write_text(secrets.token_hex(32))
    return path


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(earlier)
