"""The real W&B client: offline by reading its file back, online against a loopback stand-in."""

import gzip
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from groundrod.runtime.common.config.wandb_variables import tidy_wandb_variables

from harness import TESTS, Run, finish, start, tiny_config, train
from scripted import scripted_config
from warm import command, linux, offline_records

KEY = "0123456789abcdef" * 2 + "01234567"


class StandIn(ThreadingHTTPServer):
    def __init__(self, context=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.socket = context.wrap_socket(self.socket, server_side=True) if context else self.socket
        self.runs, self.streamed = [], []
        os.environ.update(
            WANDB_API_KEY=KEY,
            WANDB_BASE_URL=f"http{'s' * bool(context)}://127.0.0.1:{self.server_port}",
        )
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def vanish(self):
        self.shutdown()
        self.server_close()

    def answer(self, query, variables):
        if "upsertBucket" in query:
            self.runs.append(variables)
            first = self.runs[0]
            project = {"id": "p", "name": first["project"], "entity": {"id": "e", "name": "team"}}
            bucket = {"id": "b", "name": first["name"], "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": len(self.runs) == 1}}
        if "upsertSweep" in query:
            project = {"id": "p", "name": "sweeps", "entity": {"id": "e", "name": "team"}}
            self.sweep = variables["config"]
            sweep = {"name": "abc", "project": project}
            return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            commands, self.commands = self.commands, []
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if "sweep(" in query:
            sweep = {"id": "s", "name": "abc", "config": self.sweep, "state": "RUNNING"}
            return {"project": {"sweep": sweep | {"runs": {"edges": []}}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "v", "entity": "team", "username": "me"}, "serverInfo": {}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
        if self.path.endswith("file_stream"):
            self.server.streamed.append(body)
            answer = {}
        else:
            answer = {"data": self.server.answer(body["query"], body.get("variables"))}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    stand_in = StandIn()
    yield stand_in
    stand_in.vanish()


def assert_no_key_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


@pytest.mark.warm
def test_without_a_login_the_offline_run_holds_everything():
    os.environ["WANDB_MODE"] = "auto"
    run = train(tiny_config(), "wandb.log_model=true", "wandb.tags=[a, 010]", "wandb.group=g")
    assert "not logged in" in run.output
    assert Path(run.output.partition("wandb sync ")[2].splitlines()[0]).is_dir()
    records = offline_records(*run.folder.glob("wandb/offline-run-*"))
    started = records["run"][0]
    assert (started["tags"], started["run_group"]) == (["a", "010"], "g")
    assert "tiny.Line" in str(started["config"])
    assert "worker_start_method" in str(started["config"])
    history = [record["item"] for record in records["history"]]
    assert [row["trainer/global_step"] for row in history] == [int(r["step"]) for r in run.rows]
    assert history[-1]["test/loss"] == run.metrics["test/loss"]
    (artifact,) = [record for record in records["artifact"] if record["type"] == "model"]
    assert "best" in artifact["aliases"]
    assert len(records["exit"]) == 1


@pytest.mark.thorough
def test_online_two_ranks_make_one_finished_run(server):
    os.environ["WANDB_PROJECT"] = "from-env"
    Path("leaky.py").write_text(
        "import os, tiny\nclass Line(tiny.Line):\n"
        "    def on_train_start(self): print(os.environ['WANDB_API_KEY'])\n"
    )
    settings = ["trainer.strategy=ddp_spawn", "trainer.devices=2", "model._target_=leaky.Line"]
    run = train(tiny_config(), *settings)
    assert len({request["name"] for request in server.runs if request.get("name")}) == 1
    assert server.runs[0]["project"] == "from-env"
    files = [part["files"] for part in server.streamed if "files" in part]
    lines = [line for f in files for line in f.get("wandb-history.jsonl", {}).get("content", [])]
    assert len(lines) == len(run.rows)
    assert json.loads(lines[-1])["test/count"] == run.metrics["test/count"]
    assert (server.streamed[-1]["complete"], server.streamed[-1]["exitcode"]) == (True, 0)
    assert "wandb sync" not in run.output
    assert_no_key_in(run.folder)


@pytest.mark.preloaded
def test_training_finishes_when_the_server_vanishes(server):
    os.environ["WANDB_FINISH_TIMEOUT"] = "2"
    process = start("train", tiny_config(), "trainer.max_epochs=20")
    assert "/runs/" in next(line for line in process.stdout if line.startswith("wandb:"))
    server.vanish()
    run = finish(process)
    assert run.read("summary.json")["status"] == "finished"
    assert "wandb sync" in (run.folder / "train.log").read_text()
    assert "Traceback" not in run.output


@pytest.mark.warm
def test_a_silent_server_means_offline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        os.environ.update(WANDB_API_KEY=KEY, WANDB_BASE_URL=url)
        run = train(tiny_config())
    assert f"offline, because {url} does not answer" in run.output
    assert_no_key_in(run.folder)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@linux
def test_server_with_its_own_certificate_is_used_if_wandb_itself_accepts_it():
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=own -keyout key -out certificate"
    subprocess.run(make.split(), check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain("certificate", "key")
    server = StandIn(context)
    os.environ.update(WANDB_MODE="online", WANDB_INSECURE_DISABLE_SSL="true")
    try:
        command("train", tiny_config())
    finally:
        server.vanish()
    assert server.streamed[-1]["complete"]


def test_explicit_online_is_refused_rather_than_swapped():
    output = train(tiny_config(), "wandb.mode=online", expect=2).output
    assert "not logged in" in output
    assert "Traceback" not in output
    assert not Path("runs").exists()


@pytest.mark.thorough
def test_sweep_file_works_with_wandbs_own_agent(server):
    sweep = yaml.safe_load((TESTS.parent / "sweeps/mnist.yaml").read_text())
    sweep["command"][sweep["command"].index("mnist")] = tiny_config()
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    chosen = {"model.lr": {"value": 0.05}, "trainer.max_epochs": {"value": 1}}
    server.commands = [{"type": "run", "run_id": "trial1", "program": "", "args": chosen}]
    os.environ.update(PYTHONPATH=str(TESTS), WANDB_PROJECT="sweeps", WANDB_ENTITY="team")
    os.environ["PATH"] = (
        f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # activate
    )
    for words in (["sweep", "sweep.yaml"], ["agent", "--count=1", "team/sweeps/abc"]):
        subprocess.run([sys.executable, "-m", "wandb", *words], check=True, timeout=200)
    assert (server.runs[0]["name"], server.runs[0]["sweep"]) == ("trial1", "abc")
    assert "lr: 0.05" in (Run("").folder / "config.yaml").read_text()
    assert "val/loss" in str(server.streamed)
    assert (server.streamed[-1]["complete"], server.streamed[-1]["exitcode"]) == (True, 0)


@linux
def test_trials_of_a_local_sweep_are_online_runs_of_their_own_in_one_group(server):
    os.environ.update(WANDB_MODE="online", WANDB_RUN_ID="left-over", WANDB_RESUME="must")
    Path("sweep.yaml").write_text(
        f"method: grid\nproject: tuning\ncommand: [train, {tiny_config()}, '${{args}}']\n"
        "early_terminate: {type: hyperband, min_iter: 1}\n"
        "parameters: {model.lr: {values: [0.1, 0.0001]}}\n"
    )
    run = command("sweep", "sweep.yaml", "--jobs=1")
    assert "trial-002 stopped early" in run.output
    started = {
        it["name"]: (it["project"], it["groupName"]) for it in server.runs if it.get("groupName")
    }
    assert list(started.values()) == [("tuning", run.folder.name)] * 2
    assert [part["exitcode"] for part in server.streamed if part.get("complete")] == [0, 0]
    assert_no_key_in(run.folder)


@linux
def test_untidy_variables_and_an_artifacts_address_do_not_stop_a_run():
    os.environ.update(WANDB_MODE="offline", WANDB_RUN_ID="", WANDB_API_KEY=f"{KEY} ")
    os.environ.update(WANDB_TAGS="a, b,", WANDB_INIT_TIMEOUT="", WANDB_SWEEP_ID=" ")
    address = "wandb-artifact://team/project/model:v1"
    run = command("train", scripted_config(), f"model.note={address}")
    tidy_wandb_variables()  # for the program that reads the records
    (started, *_) = offline_records(*run.folder.glob("wandb/offline-run-*"))["run"]
    assert started["tags"] == ["a", "b"]
    assert address in str(started["config"])
    assert f"note: {address}\n" in (run.folder / "config.yaml").read_text()
    assert_no_key_in(run.folder)


@linux
@pytest.mark.parametrize(
    ("variables", "words", "expected"),
    [
        ({"WANDB_BASE_URL": "127.0.0.1:9"}, [], "does not take WANDB_BASE_URL"),
        ({"WANDB_FINISH_TIMEOUT": "long"}, [], "does not take WANDB_FINISH_TIMEOUT"),
        ({"WANDB_RUN_ID": "a/b"}, ["wandb.mode=disabled"], "does not take WANDB_RUN_ID"),
        ({}, [f"wandb.tags=a,{'b' * 65}"], "does not take wandb.tags"),
        ({}, [], "W&B can't start the run"),
    ],
)
def test_what_wandb_rejects_is_refused_with_the_cause(variables, words, expected):
    os.environ.update(variables, WANDB_MODE="offline")
    if not (variables or words):
        Path("config-defaults.yaml").write_text("[")  # which wandb reads
    output = command("train", scripted_config(), *words, expect=2).output
    assert expected in output
    assert "Traceback" not in output
    assert not list(Path().glob("runs/*"))


@linux
def test_offline_artifact_keeps_its_checkpoint_after_a_resume_and_a_move():
    os.environ["WANDB_MODE"] = "offline"
    settings = ["wandb.log_model=true", "trainer.max_epochs=1", "run.dir=run"]
    command("train", scripted_config(), *settings)
    logged, (first,) = Path("run/checkpoints/best.ckpt").read_bytes(), Path().glob("run/*/offline*")
    command("resume", "run", "trainer.max_epochs=2")
    assert Path("run/checkpoints/best.ckpt").read_bytes() != logged
    (artifact,) = [it for it in offline_records(first)["artifact"] if it["type"] == "model"]
    Path("run").rename("moved")
    assert Path(artifact["manifest"]["contents"][0]["local_path"]).read_bytes() == logged
