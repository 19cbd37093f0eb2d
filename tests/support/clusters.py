"""Real Ray and Slurm clusters, each in a network namespace that has only loopback."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from support.network import IP
from support.shell import Background, eventually

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES
"""


class _Cluster:
    """It takes over the shell, whose commands then run beside it."""

    def __init__(self, shell, network):
        self._shell, self._prefix, self._daemons = shell, network.island(), []
        shell.command = [*self._prefix, *shell.command]
        self.folder = Path(tempfile.mkdtemp(prefix="c"))  # short, since sockets go in it
        self.folder.chmod(0o755)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for daemon in reversed(self._daemons):
            daemon.kill_all()
            print(daemon.output)  # pytest shows this if the test has failed.
        if exception[0] is not None:
            for process in self._shell.processes():
                with suppress(psutil.Error):
                    process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command):
        done = subprocess.run([*self._prefix, *command], env=self._shell.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def _start(self, *command, **variables):
        log, env = self.folder / f"daemon-{len(self._daemons)}.txt", self._shell.env | variables
        self._daemons.append(Background([*self._prefix, *command], log, cwd=self.folder, env=env))
        return self._daemons[-1]


class Ray(_Cluster):
    ADDRESS = "127.0.0.1:6379"

    def __init__(self, shell, network):
        super().__init__(shell, network)
        shell.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(self.folder), "PYTHONUNBUFFERED": "1"}
        shell.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        shell.env |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}

    def node(self, *flags, takes_jobs=False):
        """The first is the head. Each has a disk of its own, and so no token. Its GPU is only a number."""
        role = [f"--address={self.ADDRESS}"] if self._daemons else ["--head", f"--include-dashboard={takes_jobs}"]
        fixed = ["--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1", "--object-store-memory=80000000"]
        disk = self.folder / str(len(self._daemons))
        own = {"SWEEP_HOME": str(disk / "state"), "CUDA_VISIBLE_DEVICES": "99"}
        node = self._start("ray", "start", *role, *fixed, *flags, f"--temp-dir={disk}", **own)
        node.wait_for("Ray runtime started")
        return node


class Slurm(_Cluster):
    @staticmethod
    def is_installed():
        return all(shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "munged", "sbatch"))

    def start(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unused, needs nothing of the host
        (folder / "spool").mkdir()
        self._shell.env |= {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{self._shell.env['PATH']}:/usr/sbin"}
        self.run(IP, "address", "add", "127.0.0.2/8", "dev", "lo")  # with one address, neither daemon listens
        self.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = {"key-file": "key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "seed"}
        self._start("munged", "--foreground", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        eventually((folder / "munge.sock").exists)
        self._start("slurmctld", "-D", "-c")
        self._start("slurmd", "-D", "-N", "localhost")
        eventually(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle")

    def jobs(self, *flags):
        """Each one's state, by its id."""
        return dict(map(str.split, self.run("squeue", "--noheader", "--array", "--format=%i %T", *flags).splitlines()))

    def skip_requeue_delay(self, job):
        """Start a requeued job soon, where Slurm would wait for two minutes.

        Slurm revokes a requeued job's credential and dates that in whole seconds. A job that starts again within the
        same second fails with "Job credential revoked", so `StartTime=now` is too early.
        """
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
