"""`run.remote` through s3fs, against a real server."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import private_s3
import pytest

from groundrod.runtime.common.storage.remote.local_copy import Record
from groundrod.runtime.common.storage.remote.store import Store, local_name

from launching import PROGRAM, SETTINGS, assert_same_run, run
from private_slurm import free_ports, wait_until
from warm import checkpoint, command, contents, launch, summary, wait

pytestmark = pytest.mark.timeout(600)
TASK = [*SETTINGS, "run.batches_per_step=2", "run.resume=auto"]


@pytest.fixture(scope="module")
def server():
    with private_s3.running() as it:
        yield it


@pytest.fixture
def url(server, tmp_path):
    os.environ.update(server.variables)
    return f"s3://bucket/{tmp_path.name}"


def start(*words):
    with Path("output").open("wb") as output:
        return launch(words, output.fileno())


def test_another_machine_goes_on_and_no_credential_is_stored(server, url, tmp_path, unbroken):
    command("train", *TASK, f"run.remote={url}", fault="stop step 0 20", expect=143)
    shutil.rmtree("runs")
    two = "trainer.strategy=ddp", "trainer.devices=2"
    assert "resumed from last.ckpt" in run(*PROGRAM, "train", *TASK, f"run.remote={url}", *two)
    copy = server.fetch(tmp_path.name, "copy")
    assert_same_run(copy, unbroken)
    ids = [it.name.rpartition("-")[2] for it in copy.glob("wandb/offline-run-*")]
    assert ids == [summary(copy)["wandb_id"]] * 2
    secret = server.variables["AWS_SECRET_ACCESS_KEY"].encode()
    assert not [path for path, it in contents(".").items() if type(it) is bytes and secret in it]


@pytest.mark.parametrize(
    ("variables", "bucket", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "bucket", "PermissionError"),
        ({}, "missing", "bucket does not exist"),
        ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_ports(1)[0]}"}, "bucket", "can't use"),
    ],
    ids=["credentials", "bucket", "server"],
)
def test_a_store_that_takes_nothing_is_refused(server, url, variables, bucket, cause):
    os.environ.update(variables)
    assert cause in command("train", *TASK, f"run.remote=s3://{bucket}/run", expect=2).output
    assert not [*Path().glob("runs/*/summary.json")]
    assert server.ask("print(fs.ls(''))").stdout.strip() == "['bucket']"


@pytest.mark.parametrize("machine", ["dies too", "lives"])
def test_a_server_that_stops_within_an_upload(
    server, url, tmp_path, unbroken, monkeypatch, machine
):
    def copy(source, target, size, real=shutil.copyfileobj, seen=[]):  # noqa: B006
        """The third last.ckpt is cut off once the server has its first part."""
        if str(getattr(source, "name", "")).endswith(".outgoing/checkpoints/last.ckpt"):
            seen.append(1)
            if len(seen) == 3:
                target.write(source.read(5 * 2**20))
                target.flush()
                assert target.parts
                os.kill(
                    server.process.pid, signal.SIGKILL
                )  # Popen would take it for gone in a fork
        real(source, target, size)

    monkeypatch.setattr(Store, "__init__", with_small_parts(Store.__init__))
    words = "train", *TASK, f"run.remote={url}", "callbacks.ballast._target_=fragile.Ballast"
    with monkeypatch.context() as patches:
        patches.setattr(shutil, "copyfileobj", copy)
        patches.setattr("groundrod.runtime.supervisor.mirror._SHARE_OF_A_CPU", 1)
        pid = start(*words, "model.pause=0.1")
    server.process.wait(60)
    folder = Path(local_name(url))
    try:
        wait_until(lambda: "keep trying" in Path("output").read_text(), "it is reported", 120)
        wait_until(lambda: checkpoint(folder)["global_step"] == 72, "training has gone on", 60)
        assert not Record.of(folder).is_sent
        assert "finished:" not in Path("output").read_text()
        if machine == "dies too":
            os.kill(pid, signal.SIGKILL)
    finally:
        server.start()
    assert wait(pid, 120) == (0 if machine == "lives" else -9), Path("output").read_text()
    if machine == "dies too":
        shutil.rmtree("runs")
        assert "resumed from last.ckpt" in command(*words).output
    assert_same_run(server.fetch(tmp_path.name, "copy"), unbroken)


def with_small_parts(stock):
    def init(store, url):
        stock(store, url)
        store._fs.default_block_size = 5 * 2**20

    return init


def test_nodes_need_no_shared_folder(server, url, tmp_path, unbroken):
    def on_two_nodes(name, **variables):
        """Each node sees its own empty folder as runs/."""
        nodes, port = [], free_ports(1)[0]
        for rank in (0, 1):
            for place in ("runs", f"{name}{rank}"):
                Path(place).mkdir(exist_ok=True)
            train = shlex.join([*PROGRAM, "train", *TASK, f"run.remote={url}"])
            own = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            environment = os.environ | {k: str(it) for k, it in (own | variables).items()}
            line = f"mount --bind {name}{rank} runs && SUPERVISOR=$$ exec {train} > {rank}.log 2>&1"
            nodes.append(subprocess.Popen(["unshare", "-m", "sh", "-c", line], env=environment))
        return [it.wait(240) for it in nodes]

    def logs():
        return "\n".join(Path(f"{it}.log").read_text() for it in (0, 1))

    assert on_two_nodes("first", FAULT="stop step 0 20")[0] == 143, logs()
    assert on_two_nodes("second") == [0, 0], logs()
    assert "resumed from last.ckpt" in logs()
    assert_same_run(server.fetch(tmp_path.name, "copy"), unbroken)
