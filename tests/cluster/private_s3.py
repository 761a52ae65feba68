"""A real S3 server on loopback: SeaweedFS, with its own ports, key and folder."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from private_slurm import free_ports, wait_until

PARTS = ("master", "volume", "filer", "s3")


class Server:
    def __init__(self, home):
        self.home, secret = home, secrets.token_hex(16)
        kinds = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
        self.ports = dict(zip(kinds, free_ports(len(kinds)), strict=True))
        keys = [{"accessKey": "tests", "secretKey": secret}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (home / "users.json").write_text(json.dumps({"identities": [user]}))
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        program = shutil.which("weed") or Path(sys.prefix, "seaweedfs/bin/weed")
        words = [program, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."]
        words += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
        words += ["-s3.config=users.json", "-s3.port.iceberg=0", "-filer.localSocket=filer.sock"]
        words += ["-s3.localSocket=s3.sock", *(f"-{k}={it}" for k, it in self.ports.items())]
        with (self.home / "log").open("ab") as log:
            self.process = subprocess.Popen(words, cwd=self.home, stdout=log, stderr=log)
        wait_until(self.is_ready, "SeaweedFS takes files", 120)

    def is_ready(self):
        assert self.process.poll() is None, (self.home / "log").read_text()
        return not self.ask(
            "fs.exists('bucket') or fs.mkdir('bucket'); fs.pipe('bucket/ready', b'1')"
        ).returncode

    def ask(self, code):
        """In a process of its own, since s3fs's thread would not live through the tests' forks."""
        words = [sys.executable, "-c", f"import s3fs; fs = s3fs.S3FileSystem(); {code}"]
        environment = os.environ | self.variables
        return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=120)

    def fetch(self, name, folder):
        done = self.ask(f"fs.get('bucket/{name}', {str(folder)!r}, recursive=True)")
        assert not done.returncode, done.stderr
        return Path(folder)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="s3-") as home:
        server = Server(Path(home))
        try:
            server.start()
            yield server
        finally:
            server.kill()
