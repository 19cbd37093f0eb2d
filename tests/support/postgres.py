"""A PostgreSQL cluster of our own, on loopback and on a socket in its folder."""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import psycopg


def _programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    password = "hunter2-of-the-database"

    @staticmethod
    def is_installed():
        return _programs() is not None

    def __enter__(self):
        self.folder, self._names = Path(tempfile.mkdtemp(prefix="postgres-")), count()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self.folder / "password").write_text(self.password)
        if self._user:
            shutil.chown(self.folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self._run("initdb", "--username=sweep", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *exception):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        self._run("pg_ctl", "start", "--log=log", "-o", f"-h 127.0.0.1 -p {self.port} -k {self.folder}")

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
