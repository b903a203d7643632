"""Runs `nbl` with every fit of over 2,000 rows counting as long: spread_study.py FAULT_FOLDER ARGUMENTS...

Each spread fit notes its members there. If the folder has a file named pause, the fit waits at its third
gradient until that file is gone.
"""

import sys
import time
from pathlib import Path

from libnbl.cli import main
from libnbl.engine import batching, final_fit, fits, pipeline
from libnbl.engine.running import run_batch

FOLDER = Path(sys.argv[1])


def watched(evaluation, batch, allocation):
    from libnbl.blocks import rows

    def gather():
        team = allocation.team()
        total, calls = team.total, []

        def noting(cut, call):
            calls.append(cut.make and call.args[1].__name__)
            if calls.count("gradient") == 3 and calls[-1] == "gradient":
                while (FOLDER / "pause").exists():
                    (FOLDER / "paused").touch()
                    time.sleep(0.1)
            result = total(cut, call)
            if calls[-1] == "gradient":
                with (FOLDER / "gradients").open("a") as file:
                    print(
                        batch[0].name, sum(cut.key in each.blocks for each in team._members), allocation.gpus, file=file
                    )
            return result

        team.total = noting
        return team

    rows.BLOCK_VALUES = 1
    return run_batch(evaluation, batch, allocation._replace(team=allocation.team and gather))


def costly(head, rows, *sizes, cost=fits.fit_cost):
    found = cost(head, rows, *sizes)
    return found._replace(seconds=1000, gpu_memory=20 << 30) if rows > 2000 and head.uses_solver else found


def spread_all(costs, capacity, _):
    return {key: cost._replace(cores=capacity.cpus if cost.gpu_memory else 1) for key, cost in costs.items()}


final_fit.fit_cost = fits.fit_cost = costly
batching.run_batch, pipeline.spread = watched, spread_all
sys.exit(main(sys.argv[2:]))
