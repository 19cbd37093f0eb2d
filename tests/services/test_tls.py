"""What crosses the wire between a controller and an agent, each in a network namespace of its own."""

import re
import sys

import pytest

from support.folders import write
from support.network import with_empty
from support.paths import REPOSITORY
from support.shell import eventually

pytestmark = pytest.mark.service

LAUNCH = "import isosweep; isosweep.launch('toy.yaml', ship_code=True, host='0.0.0.0', no_tls=True)"


class TwoMachines:
    """The hub has a project. The other machine cannot see that, and its link is captured."""

    def __init__(self, shell, network):
        shell.env |= {"WANDB_MODE": "disabled", "TOY_SIGNS": str(shell.folder), "no_proxy": "*"}
        files = ["toy.py", shell.toy_sweep(run_cap=1)]
        self.project = write(shell.folder / "project", {name: (shell.folder / name).read_text() for name in files})
        self._shell, self._prefix = shell, network.machine()[1]
        self.capture = shell.folder / "capture"
        program = [sys.executable, "-P", REPOSITORY / "tests" / "support" / "capture.py"]
        shell.start_command(*self._prefix, *program, "uplink", self.capture).wait_for("capturing")

    def paste(self, line):
        """Run a line in a shell on the other machine. Its agent exits with the sweep."""
        home = {"SWEEP_HOME": str(self._shell.folder / "elsewhere")}
        bash = ["bash", "-c", f"{line} --exit-when-done"]
        return self._shell.start_command(*self._prefix, *with_empty(self.project), *bash, env=home)

    def secrets_seen(self):
        """Which of the token and the shipped code are in the capture. An archive shows by its first compressed file."""
        (archive,) = self._shell.home.glob("code/*.zip")
        secrets = {"token": (self._shell.home / "agent.token").read_bytes(), "code": archive.read_bytes()[:200]}
        packets = self.capture.read_bytes()
        return {name for name, secret in secrets.items() if secret in packets}


def attach_line(command):
    command.wait_for("sweep agent --url")
    return re.search(r"SWEEP_TOKEN=.*", command.output)[0]


def test_the_printed_line_attaches_an_agent_in_private_and_only_to_its_own_controller(shell, network):
    machines = TwoMachines(shell, network)
    shell.env["SWEEP_LEASE_SECONDS"] = "60"
    (shell.folder / "hold").touch()
    flags = ["toy.yaml", "--ship-code", "--host=0.0.0.0"]
    launch = shell.start("launch", *flags, prefix=network.hub, cwd=machines.project)
    line = attach_line(launch)
    old_line = re.sub(r"https(://[^/]+)\S+", r"http\1", line)
    assert "speaks TLS" in machines.paste(old_line).wait(2)
    agent = machines.paste(line)
    eventually((shell.folder / "held").exists)
    launch.process.kill()
    launch.process.wait()

    # This controller would accept the token. Only its certificate differs.
    other_home = {
        "SWEEP_HOME": str(shell.folder / "other"),
        "SWEEP_AGENT_TOKEN": (shell.home / "agent.token").read_text(),
    }
    other = shell.start("serve", "--host=0.0.0.0", env=other_home, prefix=network.hub)
    other.wait_for("listening")
    assert "not the one that the URL pins" in machines.paste(line).wait(2)
    agent.wait_for("not the one that the URL pins")
    assert "No agent is attached" in shell.start("agents", env=other_home, prefix=network.hub).wait()
    other.process.kill()
    other.process.wait()

    serve = shell.start("serve", "--host=0.0.0.0", prefix=network.hub)
    assert attach_line(serve).split()[-1] == line.split()[-1]
    (shell.folder / "hold").unlink()
    agent.wait()
    assert [(trial["state"], trial["attempts"]) for trial in shell.json("trials")] == [("complete", 1)]
    assert machines.capture.stat().st_size > 20_000 and machines.secrets_seen() == set()


def test_with_no_tls_the_capture_shows_both(shell, network):
    """This is the control. It also takes `no_tls` from Python to a controller in the background."""
    machines = TwoMachines(shell, network)
    launch = shell.start_command(*network.hub, sys.executable, "-c", LAUNCH, cwd=machines.project)
    assert "not encrypted" in launch.wait()
    machines.paste(attach_line(launch)).wait()
    assert machines.secrets_seen() == {"token", "code"}
