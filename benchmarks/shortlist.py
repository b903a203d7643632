"""The best of eight backbones: what a shortlist saves, and whether its winner ties with the full study's.

By default the choice is replayed on cached features, each time with a new split and a new sample, and is charged the
recorded time of every image that it asks for. With --real, both studies are run from nothing and timed.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
from common import measured_run, repeated, verdict

import libnbl
from libnbl.analysis.advice import Candidate
from libnbl.analysis.intervals import Errors, Scoring
from libnbl.cache.features import known_unreadable
from libnbl.cache.shelf import Shelf
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.metrics import unpack_correct
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.engine.data.preparation import prepare
from libnbl.engine.executor import Allocation
from libnbl.engine.running import run_batch
from libnbl.engine.shortlist import Shortlist
from libnbl.hashing import digest_values
from libnbl.report.formats import percent

BACKBONES = {
    "dinov2-s": {"name": "timm:vit_small_patch14_dinov2.lvd142m", "input_size": 224},
    "clip-b32": {"name": "open_clip:hf-hub:timm/vit_base_patch32_clip_224.openai"},
    "resnet50": {"name": "timm:resnet50.a1_in1k"},
    "resnet18": {"name": "timm:resnet18.a1_in1k"},
    "resnet50-tv": {"name": "resnet"},
    "clip-r50": {"name": "clip"},
    "vit-b16": {"name": "vit"},
    "siglip2-b16": {"name": "open_clip:hf-hub:timm/ViT-B-16-SigLIP2"},
}
LEAST_SPEED_UP, LEAST_SHARE_TIED = 3, 19 / 20


def resplit(plan: libnbl.Plan, replay: int) -> PreparedDataset:
    """Give every row a new id, from which the split and the sample are drawn. Its pixels keep their features."""
    ((label, data),) = plan.datasets.items()

    def renamed(rows: pa.Table) -> pa.Table:
        ids = [digest_values(name, replay) for name in rows["id"].to_pylist()]
        return rows.set_column(rows.column_names.index("id"), "id", pa.array(ids, pa.string()))

    survey = replace(data.survey, source=data.source.with_rows(renamed))
    return prepare(data.spec, survey, plan.study, {}, known_unreadable(plan.cache), plan.copy_searches.get(label))


def shortlisted(plan: libnbl.Plan, data: PreparedDataset, length: int) -> Shortlist:
    with tempfile.TemporaryDirectory() as scratch:
        shortlist = Shortlist({job.extraction.spec.label: job.extraction for job in plan.jobs}, length, Shelf(scratch))
        while True:
            shortlist.read_cache(data, plan.metrics[data.spec.label][0])
            if not shortlist.round:
                return shortlist
            for work in shortlist.round.agenda.to_run():
                if failure := run_batch(None, [work], Allocation())[work.key].get("traceback"):
                    sys.exit(failure)


def full_study(plan: libnbl.Plan, data: PreparedDataset) -> dict[Candidate, Errors]:
    """Score every backbone and head on the test rows at the largest size, which is where a study chooses."""
    design, errors = data.design, {}
    answers = design.target.answers(data.rows["label"].take(design.test), data.classes)
    is_balanced = plan.metrics[data.spec.label][0] == "balanced_error"
    scoring = Scoring.of(design.units[design.test], answers, is_balanced=is_balanced, is_cross_validated=False)
    for job in plan.jobs:
        ((feature_set, _),) = job.agendas
        job.extraction.read_cache(data)
        features = job.extraction.features[0].take(np.arange(design.row_count))
        evaluation = Evaluation(design, features, with_pool=feature_set.uses_pool)
        for label, head in feature_set.heads.items():
            correct = unpack_correct(evaluation.score(head, design.sizes[-1], 0)[0]["correct"], answers.size)
            errors[feature_set.label, label] = Errors.of(~correct[None], scoring)
    return errors


def replay(study: Path, given: argparse.Namespace, scratch: Path) -> bool:
    plan = libnbl.plan(study, set=given.set, out=scratch / "plan", cache=given.cache)
    if plan.searches_left or any(job.images_left for job in plan.jobs):
        print("Extracting what the cache lacks")
        settings = [*given.set, "heads=nb", "seeds=1"]
        libnbl.run(study, set=settings, out=scratch / "extraction", cache=given.cache, progress=False)
        plan = libnbl.plan(study, set=given.set, out=scratch / "plan", cache=given.cache)
    costs = {each.label: each.provenance["cost"]["seconds_per_image"] for each, _ in plan.agendas}
    print("ms an image:", ", ".join(f"{label} {1000 * cost:.0f}" for label, cost in costs.items()))
    found: dict[int, list[tuple[float, float, bool]]] = {length: [] for length in given.shortlist}
    for number in range(given.first, given.first + given.replays):
        errors = full_study(plan, data := resplit(plan, number))
        ranking = sorted(errors, key=lambda pair: errors[pair].mean)
        for length, replays in found.items():
            shortlist = shortlisted(plan, data, length)
            images = dict.fromkeys(costs, len(data.rows)) | {each.backbone: each.images for each in shortlist.dropped}
            share = sum(costs[label] * images[label] for label in costs) / (len(data.rows) * sum(costs.values()))
            winner = next(pair for pair in ranking if pair[0] in shortlist.remaining)
            behind = (errors[winner] - errors[ranking[0]]).difference()
            replays.append((share, behind.value, not behind.sign))
            print(
                f"replay {number}, shortlist {length}: {1 / share:.1f}x; {winner[0]} is {percent(behind)} points "
                f"behind {ranking[0][0]}",
                flush=True,
            )
    holds = []
    for length, replays in found.items():
        share, behind, tied = map(fmean, zip(*replays, strict=True))
        print(f"shortlist {length}: the winner is {100 * behind:.1f} points behind on average")
        faster = verdict(
            f"extraction is {1 / share:.1f}x as fast (at least {LEAST_SPEED_UP}x)", share <= 1 / LEAST_SPEED_UP
        )
        holds.append(
            verdict(f"{tied:.0%} of winners tie (at least {LEAST_SHARE_TIED:.0%})", tied >= LEAST_SHARE_TIED) and faster
        )
    return holds[0]


def real(study: Path, given: argparse.Namespace, scratch: Path) -> bool:
    libnbl.plan(study, set=given.set, out=scratch / "plan", download=True)
    seconds = {}
    for name, more in (("short", [f"shortlist={given.shortlist[0]}"]), ("full", [])):
        seconds[name] = measured_run(study, *repeated("--set", given.set + more), f"--out={scratch / name}").seconds
        print(f"the {name} study: {seconds[name]:.0f} s", flush=True)
    (short,), (full,) = (libnbl.load(scratch / name).assessments.values() for name in seconds)
    ratio = seconds["full"] / seconds["short"]
    faster = verdict(f"the shortlist is {ratio:.1f}x as fast (at least {LEAST_SPEED_UP}x)", ratio >= LEAST_SPEED_UP)
    return verdict(f"{short.chosen} ties with {full.chosen}", full.rankings[full.m][short.chosen].is_tied) and faster


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="as for nbl run --dataset")
    parser.add_argument("--set", action="append", default=[], help="as for nbl run")
    parser.add_argument("--backbones", nargs="+", default=list(BACKBONES), choices=BACKBONES)
    parser.add_argument("--shortlist", nargs="+", type=int, default=[1], help="lengths; the first sets the exit code")
    parser.add_argument("--replays", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the number of the first replay")
    parser.add_argument("--cache", default="runs/benchmarks/cache")
    parser.add_argument("--real", action="store_true")
    given = parser.parse_args()
    given.set = [f"datasets=[{json.dumps(given.dataset)}]", "evaluation=holdout", *given.set]
    with tempfile.TemporaryDirectory() as scratch:
        tables = [{"label": label} | BACKBONES[label] for label in given.backbones]
        lines = ["[[backbones]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in each.items()) for each in tables]
        (study := Path(scratch, "backbones.toml")).write_text("\n".join(lines))
        return not (real if given.real else replay)(study, given, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
