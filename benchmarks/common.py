"""What the benchmarks share: their arguments, cached features, and `nbl run` with its memory measured."""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psutil
from scipy.special import logsumexp

import libnbl
from libnbl.arrays import Floats, Integers
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.targets import Target
from libnbl.engine.feature_set import FeatureSet

BACKBONES = {
    "dinov2": {"name": "timm:vit_small_patch14_dinov2.lvd142m", "input_size": 224},
    "clip": {"name": "open_clip:hf-hub:timm/vit_base_patch32_clip_224.openai"},
    "resnet50": {"name": "timm:resnet50.a1_in1k"},
    "vit-b": {"name": "vit"},
}


class Sample(NamedTuple):
    train: Floats
    train_codes: Integers
    test: Floats
    test_codes: Integers

    def evaluation(self) -> Evaluation:
        codes = np.concatenate([self.train_codes, self.test_codes])
        target = Target(codes.tolist(), len(self.train), np.arange(len(codes), dtype=np.uint64))
        design = Design(target, (len(self.train), len(self.test), 0, 0))
        return Evaluation(design, np.concatenate([self.train, self.test]))


def paper_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("datasets", nargs="+", help="as for nbl run --dataset")
    parser.add_argument("--cache", default="runs/benchmarks/cache")
    return parser


def repeated(option: str, values: list[str]) -> list[str]:
    return [f"{option}={value}" for value in values]


def cached_features(dataset: str, backbone: str, cache: str) -> tuple[FeatureSet, Sample]:
    """Read the features that an earlier `nbl run paper` left in the cache. `backbone` is a name or a TOML table."""
    chosen = {"set": [f"backbones={backbone}"]} if backbone.startswith("{") else {"backbone": backbone}
    ((feature_set, _),) = libnbl.plan(
        "paper", dataset=dataset, out="runs/benchmarks/plan", cache=cache, **chosen
    ).agendas
    if len(feature_set.features.missing()):
        sys.exit(f"first: nbl run paper --backbone {backbone} --dataset {dataset} --cache {cache}")
    design, take = feature_set.data.design, feature_set.features.take
    codes = design.target.codes
    return feature_set, Sample(take(design.train), codes[design.train], take(design.test), codes[design.test])


@dataclass
class Measured:
    """Sampled twice a second: the driver's megabytes, its largest descendant's, and the workers in a fit task."""

    seconds: float = 0.0
    driver: list[float] = field(default_factory=list)
    worker: list[float] = field(default_factory=list)
    fitting: list[int] = field(default_factory=list)


def measured_run(*arguments: object, env: dict[str, str] | None = None) -> Measured:
    measured, started = Measured(), time.perf_counter()
    command = [sys.executable, "-m", "libnbl", "run", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=env) as driver:
        while True:
            with suppress(psutil.NoSuchProcess):
                children = driver.children(recursive=True)
                workers = [child.memory_info().rss for child in children]
                fitting = sum(child.cmdline()[:1] == ["ray::fit"] for child in children)
                measured.driver.append(driver.memory_info().rss / 1e6)
                measured.fitting.append(fitting)
                measured.worker.append(max(workers, default=0) / 1e6)
            with suppress(psutil.TimeoutExpired):
                if code := driver.wait(0.5):
                    sys.exit(f"nbl run failed with code {code}")
                break
    measured.seconds = time.perf_counter() - started
    return measured


def objective(model: Any, X: Any, y: Any) -> float:
    weights = model.coef_.astype(np.float64)
    scores = X @ weights.T + model.intercept_
    scores = np.column_stack([np.zeros(len(X)), scores]) if len(weights) == 1 else scores
    C = 1 / model.alpha if hasattr(model, "alpha") else model.C  # scikit-learn's models have alpha.
    return float(C * (logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]).sum() + (weights**2).sum() / 2)


def verdict(what: str, holds: bool) -> bool:
    print(f"{'met' if holds else 'MISSED'}: {what}")
    return holds
