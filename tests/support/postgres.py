"""A PostgreSQL cluster of our own, on loopback and on a socket in its folder."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psycopg
import pytest

from support.shell import Background


def _programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    password = "hunter2-of-the-database"  # kingfisher:ignore

    @staticmethod
    def is_installed():
        return _programs() is not None

    def __enter__(self):
        self.folder, self._names = Path(tempfile.mkdtemp(prefix="postgres-")), count()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self.folder / "password").write_text(self.password)
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "--username=sweep", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.start()
        return self

    def __exit__(self, *exception):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        """Start it without fsync, with which a recovery could take over a minute. Only the server ever crashes."""
        self._run("pg_ctl", "start", "--log=log", "-o", f"-F -h 127.0.0.1 -p {self.port} -k {self.folder}")

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_database(self, by_socket=False):
        """Its URL. The socket can be reached from any network namespace."""
        name, login = f"db{next(self._names)}", f"postgresql://sweep:{self.password}@"
        with psycopg.connect(f"{login}127.0.0.1:{self.port}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return (
            f"{login}/{name}?host={self.folder}&port={self.port}"
            if by_socket
            else f"{login}127.0.0.1:{self.port}/{name}"
        )

    def _run(self, program, *arguments):
        command, env = [_programs() / program, *arguments], {"PGDATA": str(self.folder / "data"), "LC_ALL": "C"}
        done = subprocess.run(command, cwd=self.folder, env=env, user=self._user, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


_POOLER = """\
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users
pool_mode = {mode}
server_round_robin = {round_robin}
"""


@contextmanager
def pooled(server, mode, round_robin=0):
    """The URL of a new database, behind a PgBouncer of our own."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("needs PgBouncer")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (server.folder / "users").write_text(f'"sweep" "{server.password}"\n')
    settings = {"server_port": server.port, "port": port, "mode": mode, "round_robin": round_robin}
    (file := server.folder / "pooler.ini").write_text(_POOLER.format(folder=server.folder, **settings))
    pooler = Background([program, file], server.folder / "pooler.txt", user="nobody" if os.geteuid() == 0 else None)
    try:
        pooler.wait_for("process up")
        yield server.new_database().replace(f":{server.port}/", f":{port}/")
    finally:
        pooler.process.kill()
        pooler.process.wait()
