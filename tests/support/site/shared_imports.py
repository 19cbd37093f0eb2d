"""Lets the processes that tests start share their imports, which would otherwise take most of the tests' time.

A `sweep` command or an agent's fork server calls `hand_over` as Python starts. It passes its arguments, environment and
open files to `import_server.py`, which has imported the slow libraries already and forks a process to do the work. The
first process stays as a proxy: it forwards signals and exits with the fork's status. If it is killed, so is the fork.

Processes share a server only if they agree on all that an import could read, apart from `READ_LATER`.
`pytest --cold-start` turns this off for a run, and `Shell.start_cold` for a test.
"""

import fcntl
import hashlib
import marshal
import os
import signal
import socket
import sys
from contextlib import suppress

FOLDER_VARIABLE = "TEST_IMPORT_SERVERS"
"""The variable that names the folder with the servers' sockets. Without it, every process starts cold."""
READ_LATER = (
    *("TEST_", "PYTEST_", "SWEEP_", "TOY_", "WANDB_", "AWS_", "ISOBATCH_CACHE=", "HOME=", "PATH=", "PWD=", "_="),
    *("HOLD=", "MARKS=", "START=", "STORE="),  # Only the tests' own scripts and files read these.
)
"""The beginnings of the environment's entries that are read when they are needed, and not by an import."""
NAMESPACES = ("net", "mnt", "uts")
"""The namespaces that a fork enters. A process that differs in any other gets a server of its own."""
MARK_LENGTH = 32

_REPOSITORY = __file__.removesuffix("tests/support/site/shared_imports.py")
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def hand_over():
    """Have a fork of a server do this process's work, and exit as it does. Return if this process must start cold."""
    kind = _kind_of_process()
    if kind is None or not _may_share():
        return
    files = _open_files()
    places = [os.open(path, os.O_RDONLY) for path in (".", *(f"/proc/self/ns/{name}" for name in NAMESPACES))]
    request = {
        "command": sys.orig_argv,
        "environment": dict(os.environ),
        "files": files,
        "umask": os.umask(0o077),
        "blocked": [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)],
        "ignored": [int(number) for number in _FORWARDED if signal.getsignal(number) == signal.SIG_IGN],
        "proxy": os.getpid(),
    }
    server = _connect(kind)
    socket.send_fds(server, [marshal.dumps(request)], [*places, *files])
    for file in files:
        os.close(file)  # A pipe's reader must see its end when the fork closes it.
    fork_pid = int(server.recv(32))

    def forward(number, frame):
        with suppress(ProcessLookupError):
            os.kill(fork_pid, number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    _exit_with(int(server.recv(32) or -signal.SIGKILL))


def real_pid(pid):
    """Return the pid of the fork that works for this process, or the process's own if it is no proxy."""
    with suppress(KeyError, FileNotFoundError):
        return int(os.readlink(f"{os.environ[FOLDER_VARIABLE]}/proxy-{pid}"))
    return pid


def _kind_of_process():
    """Return which of `import_server.IMPORTS` this process is about to make, or None if it is of no such kind."""
    arguments = sys.orig_argv[1:]
    if arguments and arguments[0] == os.path.join(os.path.dirname(sys.executable), "sweep"):
        return "sweep"
    if arguments[:2] == ["-P", "-m"] and "wandb" in arguments[2]:
        return "wandb"
    if arguments[-2:-1] == ["-c"] and "forkserver" in arguments[-1] and "isosweep.trial.preload" in arguments[-1]:
        return "fork server"
    return None


def _may_share():
    """Return False in a cluster's job, at a terminal, and where a test has libraries of its own that it may edit."""
    names = os.environ.keys() - {"RAY_USAGE_STATS_ENABLED"}  # A developer's own shell may have this one.
    is_in_job = any(name.startswith(("SLURM_JOB", "RAY_")) for name in names)
    has_own_libraries = any(not path.startswith(_REPOSITORY) for path in os.environ["PYTHONPATH"].split(os.pathsep))
    is_at_terminal = any(map(os.isatty, (0, 1, 2)))
    has_servers = os.path.isdir(os.environ.get(FOLDER_VARIABLE, ""))
    return has_servers and not (is_in_job or has_own_libraries or is_at_terminal)


def _open_files():
    """Return the file descriptors that this process has inherited."""
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    return [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]


def _connect(kind):
    """Return a connection to the server for this kind of process in these circumstances, starting it if need be."""
    ignored = READ_LATER if kind == "fork server" else (*READ_LATER, "CUDA_", "SIMULATED_GPUS=")  # Torch reads these.
    environment = {name: value for name, value in os.environ.items() if not f"{name}={value}".startswith(ignored)}
    with open("/proc/self/status") as status, open("/proc/self/limits") as limits:
        rights = [line for line in status if line.startswith(("Uid", "Gid", "Cap", "Cpus_allowed"))]
        rights += [os.readlink(f"/proc/self/ns/{name}") for name in ("cgroup", "ipc", "pid", "user")]
        circumstances = (kind, sys.executable, sorted(environment.items()), rights, limits.read())
    path = f"{os.environ[FOLDER_VARIABLE]}/{hashlib.sha256(repr(circumstances).encode()).hexdigest()[:16]}"
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(path):
            _start_server(kind, path, environment)
        connection.connect(path)
    return connection


def _start_server(kind, path, environment):
    """Start a server that is no descendant of this process, and that listens on its standard input."""
    folder = os.path.dirname(path)
    environment = environment | {"HOME": folder, "PATH": os.environ["PATH"], "WANDB_ERROR_REPORTING": "false"}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "TEST_MARK": "-" * MARK_LENGTH}
    script = os.path.join(os.path.dirname(__file__), "import_server.py")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        if child := os.fork():
            os.waitpid(child, 0)
            return
        if os.fork():
            os._exit(0)
        os.setsid()
        os.chdir("/")
        os.dup2(listener.fileno(), 0)
        os.dup2(os.open(f"{path}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        os.closerange(3, max(_open_files()) + 1)
        os.execve(sys.executable, [sys.executable, "-P", script, kind], environment)


def _exit_with(status):
    """Exit with that status, or die of that signal if it is negative."""
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
