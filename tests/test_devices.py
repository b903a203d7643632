"""The logistic solver on torch tensors: on the CPU always, and on a GPU where there is one."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression as Reference
from sklearn.metrics import log_loss

from libnbl import LogisticRegression, LogisticRegressionCV
from libnbl.backbones.gpu import on_gpu_if_worthwhile
from libnbl.errors import InputError
from libnbl.solvers.logistic_path import PLACEMENT, LogisticPath

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("classes", "width", "C"), [(10, 64, 1), (2, 64, 1e4), (3, 6, 0.01)])
def test_tensors_reach_scikit_learns_objective(device, dtype, classes, width, C, digits):
    X, y = digits[0][:, -width:] / 16, digits[1] % classes
    tensor = torch.tensor(X, dtype=dtype, device=device)
    ours, best = (
        LogisticRegression(C).fit(tensor, torch.tensor(y, device=device)),
        # Weights of C give the same objective, and every version of scikit-learn takes them.
        Reference(solver="newton-cg", tol=1e-9).fit(X, y, sample_weight=np.full(len(y), C)),
    )
    values = [
        C * log_loss(y, each.predict_proba(X), normalize=False) + (each.coef_**2).sum() / 2 for each in (ours, best)
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-4)
    assert np.mean(ours.predict(tensor) == best.predict(X)) > 0.99
    assert LogisticPath(tensor, y, classes).objective.point.device.type == device


def test_the_solver_makes_nothing_on_the_default_device(digits):
    """With `meta` as the default, an array made without the features' device fails as it would beside a GPU's."""
    X = torch.tensor(digits[0] / 16)
    with torch.device("meta"):
        assert LogisticRegression().fit(X, digits[1]).score(X, digits[1]) > 0.98


@pytest.mark.parametrize("device", DEVICES)
def test_a_placement_moves_every_solve_of_a_head(device, digits):
    X, y, moved = digits[0][:400], digits[1][:400], []
    earlier = PLACEMENT.set(lambda features, _: moved.append(len(features)) or torch.tensor(features, device=device))
    try:
        placed = LogisticRegressionCV().fit(X, y)
    finally:
        PLACEMENT.reset(earlier)
    assert moved == [400, 400]  # The inner folds together, and the final fit.
    np.testing.assert_allclose(placed.predict_proba(X), LogisticRegressionCV().fit(X, y).predict_proba(X), atol=0.03)


@needs_gpu
def test_only_a_large_problem_goes_to_the_gpu():
    features = np.zeros((10_000, 1000), np.float32)
    assert on_gpu_if_worthwhile(features, 2) is features
    assert on_gpu_if_worthwhile(features, 100).is_cuda


def test_a_tensor_with_a_gap_is_refused():
    with pytest.raises(InputError, match="X must be finite"):
        LogisticRegression().fit(torch.tensor([[0.0], [torch.nan]]), [0, 1])
