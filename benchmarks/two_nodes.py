"""One large `lr` fit on one Ray node, on two, and on two of which one is removed. Each node has one core.

The features are made up. One node also works in blocks, as it does in a study, since that is its faster way.
The times include starting the team's actors. The bytes are those of the messages between the leader and the
members, counted at two numbers of rows.
"""

import argparse
import asyncio
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from common import Sample, objective, verdict
from single_fits import made_up
from threadpoolctl import threadpool_limits

from libnbl import LogisticRegression
from libnbl.blocks.team import Worker
from libnbl.curves.evaluation import Evaluation
from libnbl.engine.executor import Allocation, Task
from libnbl.engine.on_ray import settings as ray_settings
from libnbl.engine.on_ray.executor import RayExecutor

_TEST_ROWS = 100


def fit(evaluation: Evaluation, rows: int, mark: Path, allocation: Allocation) -> dict[str, Any]:
    """Fit on the first rows. A team notes the bytes of each call by its kind, and sets `mark` at its fifth gradient."""
    sizes, head = defaultdict(list), LogisticRegression(scaling="none")
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        if allocation.team:
            team: Any = stack.enter_context(closing(allocation.team()))
            total = team.total

            def counted(cut: Any, call: Any) -> Any:
                before, result = team.bytes_sent, total(cut, call)
                sizes[call.args[1].__name__ if cut.make else "setup"].append(team.bytes_sent - before)
                if len(sizes["gradient"]) == 5:
                    mark.touch()
                return result

            team.total = counted
            stack.enter_context(evaluation.in_blocks(team))
        else:
            stack.enter_context(evaluation.in_blocks(stack.enter_context(closing(Worker(evaluation.features)))))
        fitted = evaluation.fit_on(head, np.arange(rows))
    return {"head": fitted, "sizes": sizes, "losses": allocation.team and team.losses}


async def measure(cluster: Any, second: Any, X: Any, y: Any, folder: Path) -> bool:
    import ray

    executor, rows = RayExecutor(0, is_local=False), len(X) - _TEST_ROWS
    evaluation = ray.put(Sample(X[:rows], y[:rows], X[rows:], y[rows:]).evaluation())
    await executor.on_every_node(Task("load", lambda *_: None, (evaluation,)))

    async def timed(name: str, workers: int, rows: int) -> dict[str, Any]:
        task = Task("fit", fit, (evaluation, rows, folder / name), memory=3 * X.nbytes, workers=workers)
        started, found = time.perf_counter(), await executor.run(task)
        found |= {"seconds": time.perf_counter() - started, "value": objective(found["head"], X[:rows], y[:rows])}
        head = found["head"]
        print(
            f"{name:22}{found['seconds']:7.1f} s {head.n_iter_:4} iterations, objective {found['value']:.2f}",
            flush=True,
        )
        return found

    one, two = await timed("one node", 1, rows), await timed("two nodes", 2, rows)
    fewer = await timed("a third of the rows", 2, rows // 3)
    losing = asyncio.create_task(timed("one node lost", 2, rows // 3))
    while not ((folder / "one node lost").exists() or losing.done()):
        await asyncio.sleep(0.1)
    await asyncio.to_thread(cluster.remove_node, second, allow_graceful=False)
    lost = await losing

    few, many = (
        [np.median(run["sizes"][kind]) for kind in ("try_step", "gradient", "hessians")] for run in (fewer, two)
    )
    for count, (step, gradient, refresh) in ((rows // 3, few), (rows, many)):
        print(f"{count:9,} rows: {step + gradient:,.0f} bytes an iteration, {refresh:,.0f} for a new preconditioner")
    gap = max(abs(run["value"] / other["value"] - 1) for run, other in ((two, one), (lost, fewer)))
    speed = one["seconds"] / two["seconds"]
    met = [
        verdict(f"two nodes are {speed:.2f} times as fast as one, of at least 1.7", speed >= 1.7),
        verdict(f"the objectives differ by {gap:.1e} of their value, of at most 1e-4", gap <= 1e-4),
        verdict("the fit lost a member and converged", lost["losses"] > 0 and lost["head"].converged_),
        verdict("the bytes do not grow with the rows", all(np.array(many) <= 1.01 * np.array(few))),
    ]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 360_000, "width": 512, "classes": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    X, y = made_up(given.rows + _TEST_ROWS, given.width, given.classes)
    X /= X.max(axis=0)
    with ExitStack() as stack:
        folder = stack.enter_context(ray_settings.node_folder())
        settings = ray_settings.node_settings(folder, ray_settings.ensure_token(folder / "token"), loopback=True)
        stack.enter_context(ray_settings.environment(settings | {"RAY_TMPDIR": str(folder)}))
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 2 * X.nbytes + (100 << 20), "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=node)
        stack.callback(cluster.shutdown)
        second = cluster.add_node(**node)
        stack.enter_context(ray.init(cluster.address, logging_level="ERROR", log_to_driver=False))
        return not asyncio.run(measure(cluster, second, X, y, folder))


if __name__ == "__main__":
    sys.exit(main())
