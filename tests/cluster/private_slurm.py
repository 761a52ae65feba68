"""A real SLURM on loopback, with its own daemons, key, ports and state.

It has two nodes, which are both this machine. Each claims eight CPUs and two GPUs, so that SLURM
hands them out as on a real node. The GPUs are harmless device files.
"""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

NODES = ("n1", "n2")
CONFIG = """\
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=8000 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=8000 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
GPUS = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"


def call(*words):
    return subprocess.check_output(words, text=True, timeout=60).strip()


def wait_until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)


def free_ports(count):
    with ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


@contextmanager
def running():
    """Start the daemons, point SLURM's commands at them, and stop them afterwards."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        home.chmod(0o755)  # munged insists

        def start(*words):
            daemon = subprocess.Popen(words)
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(host=host, home=home, ports=free_ports(3)))
        (home / "gres.conf").write_text(GPUS)
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        os.environ["SLURM_CONF"] = str(home / "slurm.conf")
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists, "munged listens", 30)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        idle = ("sinfo", "--noheader", "--partition=usual", "--states=idle", "--format=%D")
        wait_until(lambda: call(*idle) == "2", "both nodes are idle", 60)
        stack.callback(cancel_all)
        yield home / "slurm.conf"


def state(job):
    return call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


def preempt(job=None):
    """Have an urgent job take all the CPUs."""
    urgent = "--partition=urgent", "--nodes=2", "--exclusive"
    call("sbatch", *urgent, "--output=urgent.log", "--wrap=true")


def start_again(job):
    """A requeued job would wait for two minutes. slurmd refuses one in the second of its end."""
    call("scontrol", "update", f"JobId={job}", "StartTime=now+2", "TimeLimit=10")


def cancel_all():
    call("scancel", "--user=root")
    wait_until(lambda: not call("squeue", "--noheader"), "all jobs have ended", 60)
