import gc
import os
import re

import pytest
from filelock import FileLock
from hypothesis import settings
from sklearn.datasets import load_digits
from support import clean_results
from threadpoolctl import threadpool_limits

from libnbl.downloads import LONGEST_TIMEOUT, HubFile
from libnbl.tracking.client import QUIET

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "SLURM_JOB_ID", "SLURM_CPUS_ON_NODE"):
    os.environ.pop(name, None)
os.environ.update(QUIET, AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
# The libraries that the tests compare with download for themselves.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), LONGEST_TIMEOUT))
os.environ.update(ORT_DISABLE_TELEMETRY="1")  # Some tests import the runtime themselves.

# The processes that tests start share their cores with other tests, so their idle threads must not spin.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")

SLOW_FILES = re.compile(
    "test_(api|biased_labels|chain_studies|copies_in_studies|downloads|export|golden_features|gpu_path|image_studies"
    "|class_names|runtime"
    "|labelling_page|memory|packaging|predict|providers|released|reruns|run|shortlist|simulation|tracking|tracking_server)"
)


def pytest_itemcollected(item):
    is_cluster = item.path.parent.name == "cluster"
    is_slow = SLOW_FILES.fullmatch(item.path.stem) or is_cluster
    if is_slow or {"resnet18", "clean"} & set(item.fixturenames):
        item.add_marker(pytest.mark.slow)
    # A group runs on one worker, and so sets up its fixtures once. The cluster tests share one Ray head.
    item.add_marker(pytest.mark.xdist_group("cluster" if is_cluster else item.path.stem))


@pytest.fixture(autouse=True, scope="session")
def _libraries_are_not_garbage():
    """The collector would otherwise search the millions of objects of the imported libraries again and again."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def empty_stores(tmp_path_factory):
    return tmp_path_factory.mktemp("empty-stores")


@pytest.fixture(autouse=True)
def _no_earlier_downloads(tmp_path, empty_stores, monkeypatch):
    """Only MLflow's empty database passes from one test to the next, because it takes seconds to build."""
    (folder := empty_stores / tmp_path.name).mkdir()
    monkeypatch.setenv("NBL_DOWNLOADS", str(folder))
    for store in empty_stores.glob("*.db"):
        (folder / store.name).symlink_to(store)
    yield
    for store in folder.glob("*.db"):
        if not store.is_symlink():
            store.replace(empty_stores / store.name)


@pytest.fixture(autouse=True)
def _no_earlier_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """These problems are small, and spinning threads slow them on a busy machine."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def digits():
    X, y = load_digits(return_X_y=True)
    return X[:1200], y[:1200], X[1200:], y[1200:]


@pytest.fixture(scope="session")
def resnet18():
    """The name of real pretrained weights, which are then in the hub's cache."""
    HubFile("timm/resnet18.a1_in1k", "model.safetensors").fetch()
    return "timm:resnet18.a1_in1k"


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The output folder of an undisturbed run of `support.STUDY`."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "clean"  # The workers share it.
    with FileLock(folder.with_suffix(".lock")):
        return folder if (folder / "tracked.json").exists() else clean_results(folder)
