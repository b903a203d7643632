#!/usr/bin/env python3
"""Run one Ray node until Ctrl-C or TERM, with token authentication and no calls to the outside.

Other options go to `ray start`. The token is the file RAY_AUTH_TOKEN_PATH, or else ~/.ray/auth_token;
a head writes one if there is none, and every other node needs a copy.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from socket import create_server, gethostbyname

import psutil

from libnbl.engine.on_ray.settings import ensure_token, node_folder, node_settings
from libnbl.files import replacing

# The system picks these, so that two nodes can share a host.
_ANY_PORTS = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
# These lie above Ray's usual ports for workers, and below those that the system gives to servers and connections.
_UNASSIGNED_PORTS = range(20_000, 32_768)
_SHARED_MEMORY_SHARE, _TASK_MEMORY_SHARE = 0.25, 0.55  # The rest is for the driver and Ray itself.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", metavar="IP", help="the head's address for other nodes; by default loopback only")
    role.add_argument("--join", metavar="HOST:PORT", help="be a worker of this head")
    parser.add_argument("--ready-file", type=Path, help="write the head's HOST:PORT here once it is up")
    parser.add_argument("--token-from-stdin", action="store_true", help="for a worker with no copy of the token")
    ours, passed_on = parser.parse_known_args()

    token = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser().absolute()
    if ours.join and not ours.token_from_stdin and not token.is_file():
        parser.error(f"copy the head's token to {token} first")
    host = ours.listen or (ours.join or "127.0.0.1:").rpartition(":")[0]
    loopback = ip_address(gethostbyname(host)).is_loopback
    if ours.join and loopback:
        parser.error("a head on loopback takes no workers; start it with --listen IP")
    with node_folder() as folder:
        if ours.token_from_stdin:
            token = ensure_token(folder / "token")
            token.write_text(sys.stdin.read())
        settings = node_settings(folder, ensure_token(token), loopback=loopback)
        # A job's entrypoint finds this Python first.
        settings["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--temp-dir={folder}", *_ANY_PORTS]
        if ours.join:
            command += [f"--address={ours.join}"]
        else:
            command += ["--head", f"--node-ip-address={host}", f"--ray-client-server-port={_free_port(host)}"]
        with subprocess.Popen([*command, *_slurm_limits(), *passed_on], env=os.environ | settings) as node:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: node.terminate())
            if ours.ready_file:
                _announce(node, folder / "ray_current_cluster", ours.ready_file)
            return node.wait()


def _free_port(host: str) -> int:
    """Find a port for the one server of Ray's that neither takes port 0 nor can be turned off.

    Ray binds it only seconds later, and stops the whole head if it has been taken by then.
    """
    for port in random.sample(_UNASSIGNED_PORTS, 100):
        with suppress(OSError), create_server((host, port)):
            return port
    with create_server((host, 0)) as listener:  # If the fault is in the address, this says so.
        return int(listener.getsockname()[1])


def _slurm_limits() -> list[str]:
    """Ray sees the whole machine, not the allocation."""
    if "SLURM_CPUS_ON_NODE" not in os.environ:
        return []
    cpus, gpus = int(os.environ["SLURM_CPUS_ON_NODE"]), int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    per_gpu, per_node, per_cpu = (int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit in ("GPU", "NODE", "CPU"))
    megabytes = gpus * per_gpu or per_node or cpus * per_cpu
    # Where Slurm does not count memory, take as large a share of it as of the cores.
    memory = (megabytes << 20) or psutil.virtual_memory().total * min(1, cpus / (os.cpu_count() or cpus))
    return [
        f"--num-cpus={cpus}",
        f"--num-gpus={gpus}",
        f"--memory={int(_TASK_MEMORY_SHARE * memory)}",
        f"--object-store-memory={int(_SHARED_MEMORY_SHARE * memory)}",
    ]


def _announce(node: subprocess.Popen[bytes], written_by_ray: Path, ready_file: Path) -> None:
    while node.poll() is None:
        if written_by_ray.exists() and (address := written_by_ray.read_text()):
            with replacing(ready_file) as partial:
                partial.write_text(address)
            return
        time.sleep(0.2)


if __name__ == "__main__":
    sys.exit(main())
