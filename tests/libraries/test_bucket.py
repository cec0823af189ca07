"""The restart recipe on a real S3-compatible server, which the test starts on the loopback interface."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import fsspec
import psutil
import pytest

from reference_trainer._checkpoint_io.files import read_checkpoint
from tests.conftest import ROOT
from tests.libraries.job_in_a_bucket import job
from tests.programs import weights

HOST, KEY, SECRET = "127.0.0.1", "test-key", "test-secret"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def start_server(folder, ports):
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {"dir": folder, "ip": HOST, "ip.bind": HOST, "s3.ip.bind": HOST, "s3.config": folder / "s3.json", **ports}
    flags |= {"s3": "true", "s3.port.iceberg": 0, "master.telemetry": "false", "master.volumeSizeLimitMB": 256}
    with (folder / "log").open("w") as log:
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    if shutil.which("weed") is None:
        pytest.skip("SeaweedFS is not installed: there is no `weed` on the PATH.")
    folder, ports = tmp_path_factory.mktemp("server"), dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
    options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://{HOST}:{ports['s3.port']}"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    for name, value in options.items():  # For child processes.
        monkeypatch.setenv(f"FSSPEC_S3_{name.upper()}", value)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("NO_PROXY", HOST)
    monkeypatch.setenv("no_proxy", HOST)
    server = start_server(folder, ports)
    try:
        deadline, listening = time.monotonic() + 120, []
        while (HOST, ports["s3.port"]) not in listening:
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            assert time.monotonic() < deadline, "The server has not started."
            time.sleep(0.2)
            listening = [each.laddr for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
        assert {each.ip for each in listening} == {HOST}
        fsspec.filesystem("s3").mkdir("runs")
        yield "s3://runs"
    finally:
        server.kill()
        server.wait()
        for port in ports.values():  # It leaves a socket's file for some.
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()


def test_a_job_that_is_killed_during_uploads_ends_as_an_uninterrupted_one(bucket):
    store, folder = fsspec.filesystem("s3", use_listings_cache=False), f"{bucket}/job"

    def steps_after_a_kill(upload):
        command = [sys.executable, "-m", "tests.libraries.job_in_a_bucket", folder, str(upload)]
        killed = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, timeout=300)
        assert killed.returncode == -signal.SIGKILL
        found = store.ls(f"{folder}/checkpoints")
        return {Path(each).name: read_checkpoint(f"s3://{each}", weights_only=True)["global_step"] for each in found}

    # Each epoch uploads its own file, and then `last.ckpt`.
    assert steps_after_a_kill(3) == {"epoch=0-step=4.ckpt": 4, "last.ckpt": 4}
    assert steps_after_a_kill(2) == {"epoch=1-step=8.ckpt": 8, "last.ckpt": 4}
    restarted = job(folder)
    assert (restarted.ckpt_path, os.listdir()) == (f"{folder}/checkpoints/last.ckpt", [])

    whole = job("whole")
    assert weights(restarted.lightning_module.net) == weights(whole.lightning_module.net)
    assert sorted(Path(each).name for each in store.ls(f"{folder}/checkpoints")) == sorted(
        os.listdir("whole/checkpoints")
    )
    rows = store.read_text(f"{folder}/logs/job/metrics.csv").splitlines()
    assert list(dict.fromkeys(rows)) == Path("whole/logs/job/metrics.csv").read_text().splitlines()
    assert store.glob(f"{folder}/logs/board/events.out.tfevents.*")
    assert json.loads(store.cat(f"{folder}/fit-time.json"))
