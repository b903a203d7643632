"""What `precision = "int8"` does to the heads' error: the same study in float and in int8, on the same subsets.

Both are cross-validated, since a fifth of a few thousand images is too few to show half a point.
"""

import argparse
import json
import sys
import tempfile

from common import BACKBONES, verdict

import libnbl

MOST_RISE = 0.005


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="as for nbl run --dataset, or the dataset's keys as a JSON object")
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[50, 200, 1000])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", default="runs/benchmarks/cache")
    given, verdicts = parser.parse_args(), []
    dataset = json.loads(given.dataset) if given.dataset.startswith("{") else given.dataset
    keys = {"datasets": [dataset], "heads": ["nb", "lr"], "sizes": given.sizes, "seeds": given.seeds}
    for name in given.backbones:
        errors = {}
        for precision in ("auto", "int8"):
            with tempfile.TemporaryDirectory() as out:
                study = libnbl.Study(
                    backbones=[BACKBONES[name]], precision=precision, evaluation="cross-validation", **keys
                )
                results = libnbl.run(study, out=out, cache=given.cache, progress=False)
            metric = results.advice.datasets[0].metric
            errors[precision] = results.table.to_pandas().groupby(["head", "m"])[metric].mean()
        print(*(note for data in results.record.datasets.values() for note in data.notes if "int8" in note))
        rises = errors["int8"] - errors["auto"]
        for (head, m), rise in rises.items():
            print(f"  {head} with {m} labels: {100 * errors['auto'][head, m]:.1f} % in float, {100 * rise:+.2f} points")
        if results.record.feature_sets[0].precision == "int8":
            what = f"{name}: int8 changes the {metric} by {100 * rises.mean():+.2f} points on average (at most +0.5)"
            verdicts.append(verdict(what, rises.mean() <= MOST_RISE))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
