import inspect
import os
import sys
from pathlib import Path

import pytest
import torch

from groundrod.runtime import Refusal
from groundrod.runtime.common.config.config import load_config, load_stored_config
from groundrod.runtime.common.config.secret_names import is_secret_variable
from groundrod.runtime.common.storage.run_folder import RunFolder
from groundrod.runtime.supervisor.console import Console

import tiny
from harness import finish, start, tiny_config
from warm import command, linux, summary

SECRET = "hf_s3cr3t'Value"


def stored(*settings):
    config = load_config([tiny_config(), *settings])
    RunFolder(Path()).write_config(config.file_values())
    return config


def read_back(config, *settings):
    return load_stored_config("resume", Path("config.yaml"), None, settings, config.secrets.by_key)


@pytest.mark.parametrize(
    "key",
    [
        *["passwords.db", "account_key", "api_keys"],
        *["token", "hf_token", "accessToken", "use_auth_token", "password", "db_pass", "api_key"],
        *[
            "apiKey",
            "client_secret",
            "aws_secret_access_key",
            "credentials.user",
            "http.Authorization",
        ],
    ],
)
def test_typed_secret_is_not_kept_and_is_asked_for(key):
    config = stored(f"model.{key}={SECRET}")
    assert SECRET in str(config.model)
    assert "s3cr3t" not in Path("config.yaml").read_text() + str(config.source) + repr(
        config.secrets
    )
    with pytest.raises(Refusal, match=f"giving it again, as model.{key}=VALUE"):
        read_back(config)
    assert read_back(config, f"model.{key}={SECRET}").model == config.model


@pytest.mark.parametrize(
    "setting",
    [
        *["max_tokens=128", "tokenizer=bert-base", "pad_token=[PAD]x", "eos_token=endoftext"],
        *["token=<|endoftext|>", "token=50256", "use_auth_token=true", "token_dim=abcd1234"],
        *["token_file=/run/hf", "sort_key=length", "key=image", "forward_pass=double"],
        *["root=${oc.env:DATA_ROOT}", "credentials=tiny.yaml", "token_pattern=[a-z]+"],
    ],
)
def test_ordinary_value_stays_readable(setting):
    os.environ["DATA_ROOT"] = "/data/my-pictures"
    config = stored(f"model.{setting}")
    assert config.stored_values() == config.to_dict()
    assert config.source.arguments[-1] == f"model.{setting}"


def test_variables_are_told_by_their_names():
    secret = "HF_TOKEN HF_TOKEN_READ MYSQL_PWD PGPASSWORD OPENAI_API_KEY STRIPE_KEY SECRET_KEY_BASE"
    ordinary = "PWD OLDPWD TOKENIZERS_PARALLELISM HF_TOKEN_PATH SSH_AUTH_SOCK MAX_TOKENS PAD_TOKEN"
    assert list(filter(is_secret_variable, f"{secret} {ordinary}".split())) == secret.split()


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        (["model.token=${oc.env:PLAIN}"], "token: ${oc.env:PLAIN}"),
        (["model.login=${oc.env:HF_TOKEN,none}"], "login: ${oc.env:HF_TOKEN}"),
        (["model.url=db://me:${oc.env:HF_TOKEN}@host"], "url: db://me:${oc.env:HF_TOKEN}@host"),
        (["model.headers=[a, '${oc.env:HF_TOKEN}']"], "- ${oc.env:HF_TOKEN}"),
        (["model.token=${oc.env:PLAIN}", "data.login=${model.token}"], "login: ${oc.env:PLAIN}"),
        (["model.url=db://me:${oc.env:PLAIN}@host"], "url: db://me:${oc.env:PLAIN}@host"),
        (["data.source=${oc.env:WHERE}"], "source: ${oc.env:WHERE}"),
        ([f"model.login={SECRET}"], "login: ${oc.env:HF_TOKEN}"),  # put in by the shell
    ],
)
def test_reference_is_kept_and_read_again(settings, kept):
    os.environ.update(HF_TOKEN=SECRET, PLAIN="s3cr3t-too", WHERE="db://me:s3cr3t@host")
    config = stored(*settings)
    assert kept in Path("config.yaml").read_text()
    assert "s3cr3t" not in Path("config.yaml").read_text() + str(config.source)
    assert read_back(config).to_dict() == config.to_dict()
    del os.environ["HF_TOKEN"], os.environ["PLAIN"], os.environ["WHERE"]
    with pytest.raises(
        Refusal, match=r"(HF_TOKEN|PLAIN|WHERE), which is not set\.\n  try: setting"
    ):
        read_back(config)


def test_variable_that_only_contains_a_secret_is_read_again():
    os.environ.update(DB_PASSWORD="s3cr3t-too", LOGIN="me s3cr3t-too")
    config = stored("model.login=${oc.env:LOGIN}")
    assert "s3cr3t" not in Path("config.yaml").read_text()
    again = load_stored_config("eval", Path("config.yaml"), None, [], ["model.login"], consent=True)
    assert again.model == config.model


def test_copy_of_a_typed_secret_follows_it():
    config = stored("model.password=0123", "data.url=db://${model.password}@host")
    assert "0123" not in Path("config.yaml").read_text()
    assert read_back(config, "model.password=4567").data["url"] == "db://4567@host"


def test_run_folder_can_have_nothing_else_expanded():
    os.environ.update(HF_TOKEN=SECRET, PRIVATE="private")
    values = stored().file_values()
    planted = {"a": "${oc.env:HF_TOKEN}", "b": "${oc.env:PRIVATE}", "token": "${oc.decode:'1'}"}
    planted["c"] = "\\${oc.env:PRIVATE}"
    values["model"] |= planted
    values["wandb"]["name"] = "${oc.env:HF_TOKEN}"
    RunFolder(Path()).write_config(values)
    listed = ["model.b", "model.c", "model.token", "wandb.name"]
    config = load_stored_config("eval", Path("config.yaml"), None, [], listed)
    assert config.model.items() >= planted.items()
    assert config.wandb.name == "${oc.env:HF_TOKEN}"


@pytest.mark.parametrize("value", ["*s3cr3t", "!s3cr3t", '"s3cr3t\\table"'])
def test_refusal_of_bad_yaml_does_not_show_it(value):
    Path("bad.yaml").write_text(f"model:\n  password: {value}\n")
    with pytest.raises(Refusal, match=r"bad\.yaml line 2") as refusal:
        load_config(["bad.yaml"])
    assert "s3cr3t" not in str(refusal.value)


def test_secret_in_a_public_setting_is_refused():
    os.environ["HF_TOKEN"] = SECRET
    with pytest.raises(Refusal, match=r"wandb\.name .* would show a secret"):
        stored("wandb.name=${oc.env:HF_TOKEN}")
    with pytest.raises(Refusal, match=r"wandb\.group .* would show a secret"):
        stored("wandb.group=db://me:s3cr3t@host")


def test_secret_that_the_first_release_stored_stays_in_that_file_alone():
    config = load_config([tiny_config(), f"model.token={SECRET}"])
    RunFolder(Path()).write_config(config.to_dict())
    again = load_stored_config("resume", Path("config.yaml"), None, [])
    assert again.file_values()["model"]["token"] == again.model["token"] == SECRET
    assert "s3cr3t" not in str(again.stored_values())


def test_secret_is_masked_when_it_is_printed_in_pieces(capsys):

    console = Console([SECRET])
    for piece in ("a ", SECRET[:5], SECRET[5:], " h", "e\n"):
        console.write(piece, sys.stdout)
    console.screen.catch_up(lambda: False)
    assert capsys.readouterr().out == "a [hidden] he\n"


class Talkative(tiny.Line):
    def __init__(self, token: str):
        super().__init__()
        self.save_hyperparameters()
        assert token == SECRET
        print(self.hparams, {"token": token})

    def on_save_checkpoint(self, checkpoint):
        checkpoint["url"] = f"https://{self.hparams.token}@host"

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["url"] == f"https://{SECRET}@host"

    def read_input(self, path):
        return self.layer.bias.detach()

    def forward(self, x):
        return x

    def on_train_end(self):
        if self.current_epoch == 2:
            raise ValueError(self.hparams.token)


@linux
@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.preloaded
def test_no_file_and_no_output_of_a_run_has_it(typed):
    os.environ.update({"WANDB_MODE": "offline"} | ({} if typed else {"HF_TOKEN": SECRET}))
    setting = f"model.token={SECRET if typed else '${oc.env:HF_TOKEN}'}"
    again = [setting] if typed else []
    Path("talkative.py").write_text(
        "import tiny\n" + "SECRET = 'hf_s3' + \"cr3t'Value\"\n" + inspect.getsource(Talkative)
    )
    words = ["train", tiny_config(), "model._target_=talkative.Talkative", setting, "run.dir=run"]
    words += ["trainer.logger._target_=lightning.pytorch.loggers.CSVLogger"]
    words += ["trainer.logger.save_dir=run", "trainer.max_epochs=1", "run.tensorboard=true"]
    # W&B records the real command line.
    output = (finish(start(*words)) if typed else command(*words)).output
    output += command("resume", "run", "trainer.max_epochs=2", *again, expect=1).output
    output += command("eval", "run", *again).output + command("runs").output
    output += command("predict", "run", "tiny.yaml", *again).output
    assert "ValueError: [hidden]" in summary("run")["error"]
    assert "test/loss" in output
    assert "s3cr3t" not in output
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert {"hparams.yaml", "report.html", "best.ckpt"} <= {path.name for path in files}
    assert [path for path in files if b"s3cr3t" in path.read_bytes()] == []
    assert "token" in torch.load("run/checkpoints/last.ckpt")["hyper_parameters"]


@pytest.mark.parametrize("python", [[], ["python"]])
def test_only_the_value_of_a_scripts_secret_flag_is_hidden(python):
    Path("train.py").touch()
    words = ["run.seed=1", "--", *python, "train.py", "--token"]
    config = load_config([*words, "s3cr3t-Zq81", "--lr", "1"])
    assert config.source.arguments == ("train", *words, "<hidden:script.command.2>", "--lr", "1")
