"""A second Ray node on loopback, which `ray start` refuses to make: loopback_worker.py HOST:PORT GPUS"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

from libnbl.engine.on_ray.settings import node_folder

with node_folder() as folder:
    any_ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    resources = {"num_cpus": 1, "num_gpus": int(sys.argv[2]), "object_store_memory": 300_000_000}
    Node(RayParams(gcs_address=sys.argv[1], temp_dir=str(folder), **any_ports, **resources), head=False)
    print("up", flush=True)
    signal.pause()
