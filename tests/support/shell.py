"""Real `sweep` processes with a home of their own. A process that outlives its test fails it."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from support.site.shared_imports import FOLDER_VARIABLE, real_pid


def eventually(condition, seconds=90):
    """Poll for something that another process will make true, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def _real(process):
    """The process that does this one's work, which is another if this is a proxy: see `shared_imports.py`."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(real_pid(process.pid))
    return process


def _descendants(process):
    for child in process.children(recursive=True):
        yield child
        if (real := _real(child)) != child:
            yield real
            with suppress(psutil.NoSuchProcess):
                yield from _descendants(real)


class Process(subprocess.Popen):
    """A process whose signals go to its fork if it is a proxy, since a proxy cannot pass SIGSTOP on."""

    @property
    def real(self):
        return _real(psutil.Process(self.pid))

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self.real.send_signal(number)


class Background:
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as file:
            self.process = Process(command, stdout=file, stderr=file, stdin=subprocess.DEVNULL, **options)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def family(self):
        """Every process below this one."""
        return list(_descendants(self.process.real))

    def trial_processes(self):
        """An agent's: below its fork server are the supervisors, and below each of those a rank."""
        helpers = [_real(child) for child in self.process.real.children()]
        return [rank for helper in helpers for supervisor in helper.children() for rank in supervisor.children()]

    def kill_all(self):
        """As a power cut does: all are frozen first, so that none sees another go."""
        with suppress(psutil.NoSuchProcess):
            family = [self.process.real, *self.family()]
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in family:
                    with suppress(psutil.Error):
                        act(process)
        self.process.wait()

    def wait(self, status=0):
        assert self.process.wait(300) == status, self.output
        return self.output


class Shell:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "state"
        self.command = [str(Path(sys.executable).with_name("sweep"))]
        self._mark, self._started, self._numbers = uuid.uuid4().hex, [], itertools.count()
        (folder / "user").mkdir()
        own = {"SWEEP_HOME": str(self.home), "HOME": str(folder / "user"), "TEST_MARK": self._mark}
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")} | own
        self.env["CUDA_VISIBLE_DEVICES"] = ""
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        shutil.copy(Path(__file__).with_name("toy.py"), folder)
        shutil.copytree(Path(__file__).with_name("programs"), folder, dirs_exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for started in self._started:
            started.process.kill()
            started.process.wait()
        try:
            eventually(lambda: not self.processes(), seconds=20)
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()

    def processes(self):
        """Every live process that descends from this shell's, whoever its parent is now."""
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("TEST_MARK") == self._mark]

    def start_cold(self):
        """Make every process that is started from now on do its own imports, as on a user's machine."""
        self.env.pop(FOLDER_VARIABLE, None)

    def run(self, *arguments, status=0, env=None, cwd=None, timeout=360):
        command, env = [*self.command, *map(str, arguments)], self.env | (env or {})
        done = subprocess.run(command, cwd=cwd or self.folder, env=env, capture_output=True, text=True, timeout=timeout)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def use_environment(self, bin_folder):
        self.command = [str(bin_folder / "sweep")]
        self.env["PATH"] = f"{bin_folder}{os.pathsep}{self.env['PATH']}"

    def start(self, *arguments, env=None, prefix=(), cwd=None):
        return self.start_command(*prefix, *self.command, *arguments, env=env, cwd=cwd)

    def start_command(self, *words, env=None, cwd=None):
        log = self.folder / f"output-{next(self._numbers)}.txt"
        started = Background(list(map(str, words)), log, cwd=cwd or self.folder, env=self.env | (env or {}))
        self._started.append(started)
        return started

    def serve(self, **options):
        """Start a controller, and give its URL."""
        self.controller = self.start("serve", "--port=0", **options)
        self.controller.wait_for("Submit with")
        return re.search(r"listening on (\S+)\.", self.controller.output)[1]

    def script(self, name, text):
        (self.folder / name).write_text(text)
        return name

    def ended(self, file, *arguments, status=0):
        """Launch it, and give its trials."""
        self.run("launch", file, *arguments, status=status)
        return self.json("trials")

    def toy_sweep(self, parameters=None, training=None, **keys):
        sweep = {
            "name": "toy",
            "recipe": "toy:build",
            "method": "grid",
            "metric": {"name": "val_loss"},
            "parameters": {"notional_batch": {"value": 24}, "lr": {"values": [0.01, 0.001]}, **(parameters or {})},
            "training": {"budget": {"updates": 6}, "validations": 3, **(training or {})},
            **keys,
        }
        return self.write(sweep)

    def program_sweep(self, name, program, parameters, **keys):
        """A grid over those lists of values."""
        listed = {key: {"values": values} for key, values in parameters.items()}
        sweep = {"name": name, "program": program, "method": "grid", "metric": {"name": "loss"}, "parameters": listed}
        return self.write({key: value for key, value in (sweep | keys).items() if value is not None})

    def write(self, sweep):
        file = self.folder / Path(f"{sweep['name']}.yaml").name
        file.write_text(json.dumps(sweep))
        return file.name
