"""A real SLURM cluster with a configuration and a key of its own.

It runs in namespaces of its own, whose only interface is loopback. So its ports are nobody else's, and when the first
process there ends, every daemon and job ends with it.
"""

import os
import pty
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

PATIENCE = 240
"""Seconds after which a wait counts as a hang."""
NODES = ("127.0.0.1", "127.0.0.2")
"""Two daemons on this machine. Their names are addresses, so no name has to be looked up."""
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol")
_FIRST_PROCESS = "ip link set lo up && ip address add 127.0.0.2 dev lo && hostname localhost && echo ready && read"
"""It ends with its input, and so with the test. With only 127.0.0.1, the C library would find no address for SLURM."""
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=6817
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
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
KillWait=60
NodeName={nodes[0]} NodeHostname=localhost NodeAddr=127.0.0.1 Port=6818 CPUs=4
NodeName={nodes[1]} NodeHostname=localhost NodeAddr=127.0.0.1 Port=6819 CPUs=4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=200
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Unavailable(Exception):
    """Says why SLURM cannot run here."""


class Cluster:
    def __init__(self, folder, first_process):
        self.folder = folder
        self._entering = ["nsenter", f"--target={first_process}", "--net", "--uts", "--pid", "--mount"]

    def start(self, *command, cwd=None, **options):
        """Start a process in the cluster's namespaces."""
        command = [*self._entering, f"--wdns={cwd or os.getcwd()}", *map(str, command)]
        return subprocess.Popen(command, env=self.environment(), **options)

    def environment(self):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "SALLOC"))}
        return own | {"SLURM_CONF": str(self.folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}

    def run(self, *command, check=True, **options):
        """Run one of SLURM's commands, and return all that it has printed."""
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self.start(*command, stdin=subprocess.DEVNULL, **output, **options)
        said = process.communicate(timeout=PATIENCE)[0]
        assert not (check and process.returncode), said
        return said

    def run_in_terminal(self, *command, typed=""):
        near, far = pty.openpty()
        with open(near, "r+b", buffering=0) as keyboard, open(far, "r+b", buffering=0) as terminal:
            process = self.start(*command, stdin=terminal, stdout=terminal, stderr=terminal)
            if typed:
                keyboard.read(1)  # The prompt. What is typed before it may be dropped.
                keyboard.write(typed.encode())
            assert process.wait(PATIENCE) == 0

    def submit(self, *arguments, **options):
        return self.run("sbatch", "--parsable", "--open-mode=append", *arguments, **options).split()[-1]

    def describe(self, job):
        """The id of an array's last element also stands for the others."""
        lines = self.run("scontrol", "--oneliner", "show", "job", job).splitlines()
        found = [dict(field.split("=", 1) for field in line.split() if "=" in field) for line in lines]
        return next((fields for fields in found if fields["JobId"] == job), found[0])

    def has_ended(self, job):
        return self.describe(job)["JobState"] in _ENDS

    def wait_for_end(self, job):
        """Return the description of the job, once it has ended for good."""
        wait_for(lambda: self.has_ended(job))
        return self.describe(job)

    def cancel_all(self):
        self.run("scancel", "--full", "--signal=KILL", "--user=root", check=False)
        self.run("scancel", "--user=root", check=False)
        wait_for(lambda: not self.run("squeue", "--noheader"))


_ENDS = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Nothing has happened for {seconds} seconds.")
        time.sleep(0.5)
    return found


@contextmanager
def running_cluster():
    _check_machine()
    with tempfile.TemporaryDirectory(prefix="slurm") as name, ExitStack() as stack:  # A socket needs a short path.
        folder = Path(name)
        _configure(folder)
        log = stack.enter_context((folder / "daemons.log").open("w"))
        daemons = []
        stack.callback(lambda: [daemon.wait(PATIENCE) for daemon in daemons])
        cluster = Cluster(folder, stack.enter_context(_namespaces()))

        def start(program, *arguments):
            daemons.append(cluster.start(shutil.which(program, path=_PATH), *arguments, stdout=log, stderr=log))

        try:
            files = ("socket", "key-file", "pid-file", "seed-file")
            start("munged", "--foreground", *(f"--{name}={folder}/munge.{name}" for name in files))
            wait_for((folder / "munge.socket").exists, 20)
            start("slurmctld", "-D")
            for node in NODES:
                start("slurmd", "-D", "-N", node)
            wait_for(lambda: cluster.run("sinfo", "-h", "-p", "usual", "-o", "%t", check=False).split() == ["idle"], 60)
        except TimeoutError:
            raise Unavailable(f"SLURM does not start:\n{(folder / 'daemons.log').read_text()[-2000:]}") from None
        yield cluster


@contextmanager
def _namespaces():
    """Yield the id of the first process in them."""
    command = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", _FIRST_PROCESS]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"PATH": _PATH}, **streams) as holder:
        if (said := holder.stdout.readline()) != "ready\n":
            raise Unavailable(f"This machine cannot give SLURM a network of its own: {said}")
        yield psutil.Process(holder.pid).children()[0].pid


def _check_machine():
    if missing := [name for name in _PROGRAMS if shutil.which(name, path=_PATH) is None]:
        raise Unavailable(f"SLURM is not installed: there is no {missing[0]}. Debian's package is slurm-wlm.")
    if os.geteuid():
        raise Unavailable("SLURM's node daemon starts jobs only as root.")


def _configure(folder):
    folder.chmod(0o711)
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, nodes=NODES))
    key = folder / "munge.key-file"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
