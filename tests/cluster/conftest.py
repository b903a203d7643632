import secrets
import signal
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import boto3
import psutil
import pytest
import yaml
from botocore.exceptions import BotoCoreError, ClientError
from support import ROOT, free_port, hosts_in_use, is_listening, offline, require, started, wait_for

START_RAY = [sys.executable, ROOT / "cluster" / "start_ray.py", "--object-store-memory=300000000"]


@dataclass
class Head:
    """A Ray head with one CPU, from our own script, started in `folder`."""

    folder: Path
    address: str
    dashboard: str
    env: dict
    process: object

    @contextmanager
    def worker(self, gpus=0, prefix=(), stand_in=False):
        assert self.process.poll() is None, (self.folder / "head.log").read_text()
        log = self.folder / "worker.log"
        command = [*prefix, sys.executable, Path(__file__).with_name("loopback_worker.py"), self.address, gpus]
        with started(command, log, env=self.env | {"NBL_STAND_IN_GPU": "1" * stand_in}) as process:
            wait_for(lambda: "up" in log.read_text().splitlines(), "the worker", process)
            yield process


@pytest.fixture(scope="package")
def head(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("head"), free_port()
    (folder / "workflows").symlink_to(ROOT / "workflows")
    # A node that is killed counts as dead after three seconds, not a minute.
    impatient = {"initial_delay_ms": 0, "period_ms": 1000, "failure_threshold": 3}
    env = offline(
        RAY_AUTH_TOKEN_PATH=folder / "token",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,
        **{f"RAY_health_check_{name}": value for name, value in impatient.items()},
    )
    command = [*START_RAY, "--num-cpus=1", "--port=0", f"--dashboard-port={port}", "--ready-file", folder / "address"]
    with started(command, folder / "head.log", cwd=folder, env=env) as process:
        wait_for((folder / "address").exists, "the head", process)
        yield Head(folder, (folder / "address").read_text(), f"http://127.0.0.1:{port}", env, process)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    require("weed")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "team")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secrets.token_hex(8))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
    (tmp_path / "s3").mkdir()
    as_composed = yaml.safe_load((ROOT / "infra" / "compose.yaml").read_text())["services"]["s3"]["command"].split()
    command = ["weed", *as_composed, f"-dir={tmp_path}/s3", "-master.volumeSizeLimitMB=100", "-volume.max=50"]
    assert "-ip.bind=127.0.0.1" in command
    assert not [option for option in command if option.startswith("-s3.ip.bind")]  # It would open the gRPC port too.
    client = boto3.Session().client("s3")  # The default session would keep the keys of an earlier test.

    def has_bucket():
        with suppress(BotoCoreError, ClientError):
            return is_listening(ports["s3.port"]) and client.create_bucket(Bucket="nbl")

    with started(
        [*command, *(f"-{name}={port}" for name, port in ports.items())], tmp_path / "s3.log", stop=signal.SIGKILL
    ) as process:
        wait_for(has_bucket, "S3", process)
        assert hosts_in_use([psutil.Process(process.pid)]) == {"127.0.0.1"}
        yield client
