"""One fit through the estimator, beside the fastest scikit-learn solver that reaches the same objective, on one core.

The cells are a seeded sample of m, n, K, C and scaling. Features are made up: sparse and positive, with a few strong
directions, as a network's are. A solver has reached our objective if it is within 1e-4 of it, at its default
tolerance or at 1e-6; one that has not is given up at six times ours and a second, which then counts as its time.
"""

import argparse
import signal
import sys
import time
import tracemalloc
import warnings
from itertools import product
from typing import Any

import numpy as np
from common import objective, verdict
from sklearn.linear_model import LogisticRegression as Peer
from sklearn.preprocessing import minmax_scale
from threadpoolctl import threadpool_limits

from libnbl import LogisticRegression
from libnbl.arrays import Floats, Integers

GRID = [
    (20, 100, 500, 2000, 10_000, 50_000),
    (64, 512, 2048, 4096),
    (2, 10, 100, 1000),
    (1e-3, 0.1, 1, 100, 1e4),
    (False, True),
]
MOST_MULTIPLIES = 1.1e9


def made_up(m: int, n: int, K: int, seed: int = 0) -> tuple[Floats, Integers]:
    random, y = np.random.default_rng(seed), np.arange(m) % K
    hidden = 0.5 * random.standard_normal((K, 64), np.float32)[y] + random.standard_normal((m, 64), np.float32)
    X = hidden @ (random.standard_normal((64, n), np.float32) / np.sqrt(np.arange(4, 68, dtype=np.float32))[:, None])
    X += random.standard_normal((m, n), np.float32)
    return np.maximum(X, 0, out=X), y


def timed(model: Any, X: Floats, y: Integers) -> float:
    """The least of up to five, while they are quick."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.2:
        started = time.perf_counter()
        model.fit(X, y)
        times.append(time.perf_counter() - started)
    return min(times)


def give_up(*_: object) -> None:
    raise TimeoutError


def fastest_peer(X: Floats, y: Integers, C: float, target: float, limit: float) -> tuple[float, str]:
    """SAG and SAGA cannot be interrupted, and need hundreds of passes; liblinear penalises the intercept."""
    best, unknowns = (limit, "none"), X.shape[1] * (y.max() + 1 if y.max() > 1 else 1)
    for solver in ["newton-cg", "lbfgs", *["newton-cholesky"] * int(unknowns <= 2100)]:
        for tol in (1e-4, 1e-6):
            try:
                signal.setitimer(signal.ITIMER_REAL, best[0] + 0.3)
                seconds = timed(peer := Peer(alpha=1 / C, solver=solver, tol=tol, max_iter=10_000), X, y)
            except TimeoutError:
                break
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            if objective(peer, X, y) <= target * (1 + 1e-4):
                best = min(best, (seconds, solver))
                break
    return best


def peak_memory(m: int, n: int, K: int) -> bool:
    X, y = made_up(m, n, K)
    tracemalloc.start()
    seconds, peak = timed(LogisticRegression(), X, y), tracemalloc.get_traced_memory()[1] + X.nbytes
    tracemalloc.stop()
    allowed = 2.5 * X.nbytes + 4 * K * (12 * m + 40 * n)
    return verdict(
        f"m = {m:,}, n = {n}, K = {K}: {seconds:.1f} s, {peak / X.nbytes:.2f}x X with X itself", peak <= allowed
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    cells = [cell for cell in product(*GRID) if cell[0] >= 2 * cell[2] and np.prod(cell[:3]) <= MOST_MULTIPLIES]
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, give_up)
    times = []
    print("      m     n     K       C scaled  ours (s) iterations  peer (s)  ratio")
    for place in sorted(np.random.default_rng(given.seed).choice(len(cells), given.cells, replace=False)):
        m, n, K, C, is_scaled = cells[place]
        X, y = made_up(m, n, K)
        X = minmax_scale(X, copy=False) if is_scaled else X
        ours = timed(head := LogisticRegression(C), X, y)
        peer, solver = fastest_peer(X, y, C, objective(head, X, y), 6 * ours + 1)
        times.append((ours, peer))
        cell = f"{m:7,} {n:5} {K:5} {C:7g} {is_scaled!s:>6}"
        print(f"{cell} {ours:9.4f} {head.n_iter_:10} {peer:9.4f} {peer / ours:6.1f} {solver}", flush=True)
    ours_all, peer_all = np.array(times).T
    behind, slow = (ours_all - peer_all).max(), (peer_all / ours_all)[peer_all > 1]
    verdicts = [
        verdict(f"at worst {1e3 * behind:+.1f} ms against the peer (5 allowed)", behind <= 0.005),
        verdict(
            f"where it takes over a second: least {slow.min():.1f}x, median {np.median(slow):.1f}x (3x)",
            slow.min() >= 3,
        ),
        *(peak_memory(*shape) for shape in ((50_000, 512, 10), (500_000, 512, 10), (3000, 4096, 100))),
    ]
    return not all(verdicts)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
