"""docker/, as far as it can be tried with no engine: its files are checked, and its commands run on the host."""

import json
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from support.paths import HUBERT, REPOSITORY
from support.shell import eventually

pytestmark = pytest.mark.service

DOCKER = REPOSITORY / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
IMAGES_HOME = Path(re.search(r"SWEEP_HOME=(\S+)", DOCKERFILE)[1])
CERTIFICATE = Path("certificate/controller.pem")


def instruction(name):
    return json.loads(re.search(rf"(?m)^{name} .*?(\[.*\])$", DOCKERFILE)[1])


def compose_config(folder, profile, **variables):
    if (program := shutil.which("docker-compose")) is None:
        pytest.skip("needs docker-compose")
    (empty := folder / "empty.env").touch()
    command = [program, f"--env-file={empty}", f"--file={DOCKER / 'compose.yaml'}", f"--profile={profile}", "config"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def manifests():
    files = sorted(set(DOCKER.glob("kubernetes/*.yaml")) - {DOCKER / "kubernetes" / "kustomization.yaml"})
    return [manifest for file in files for manifest in YAML(typ="safe").load_all(file)]


def from_compose(folder, password, tokens):
    given = {"POSTGRES_PASSWORD": password, "SWEEP_AGENT_TOKEN": tokens[0], "SWEEP_OPERATOR_TOKEN": tokens[1]}
    services = YAML(typ="safe").load(compose_config(folder, "cpu", **given).stdout)["services"]
    chosen = (services["controller"], services["cpu-agent"])
    certificate = Path(services["cpu-agent"]["environment"]["SWEEP_CA"])
    assert certificate == IMAGES_HOME / CERTIFICATE and f"--owner sweep --mode 755 {certificate.parent}" in DOCKERFILE
    for service, mode in zip(chosen, ("rw", "ro"), strict=True):
        assert f"certificate:{certificate.parent}:{mode}" in service["volumes"]
    return [(each["command"], each["environment"], instruction("HEALTHCHECK")) for each in chosen]


def from_kubernetes(folder, password, tokens):
    secret = {"postgres-password": password, "agent-token": tokens[0], "operator-token": tokens[1], "wandb-api-key": ""}
    assert [set(each["stringData"]) for each in manifests() if each["kind"] == "Secret"] == [set(secret)]
    pods = [each["spec"]["template"]["spec"] for each in manifests() if "template" in each.get("spec", {})]
    by_name = {pod["containers"][0]["name"]: pod["containers"][0] for pod in pods}

    def environment(container):
        return {e["name"]: e.get("value") or secret[e["valueFrom"]["secretKeyRef"]["key"]] for e in container["env"]}

    chosen = (by_name["controller"], by_name["agent"])
    assert by_name["controller"]["startupProbe"]["httpGet"]["scheme"] == "HTTPS"
    (mount,) = [mount for mount in by_name["agent"]["volumeMounts"] if mount["name"] == "certificate"]
    assert environment(by_name["agent"])["SWEEP_CA"] == f"{mount['mountPath']}/{CERTIFICATE.name}"
    assert f"cat {IMAGES_HOME / CERTIFICATE}" in (REPOSITORY / "docs" / "containers.md").read_text()
    return [(each["args"], environment(each), each["livenessProbe"]["exec"]["command"]) for each in chosen]


@pytest.mark.parametrize("read", [from_compose, pytest.param(from_kubernetes, marks=pytest.mark.long)])
def test_the_containers_commands_run_a_sweep_on_postgresql_and_survive_a_stop(read, shell, postgres):
    """Only the paths are changed, and the names of hosts, to a form of 127.0.0.1 that the certificate does not list."""
    tokens, database = [secrets.token_hex(16) for _ in range(2)], postgres.new_database().partition("@")[2]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])

    def local(text):
        text = re.sub(r"@[\w-]*database/sweeps", f"@{database}", text).replace("7711", port)
        text = re.sub(rf"^/.*/{CERTIFICATE.name}$", str(shell.folder / "controller" / CERTIFICATE), text)
        return re.sub(r"0\.0\.0\.0|(?<=//)[\w-]*controller", "127.1", text)

    def container(name, arguments, environment, check):
        assert instruction("ENTRYPOINT")[-1] == check[0] == "sweep"
        env = {key: local(value) for key, value in environment.items() if value is not None}
        env |= {"SWEEP_HOME": str(shell.folder / name), "no_proxy": "*"}
        shell.run(*check[1:], env=env, status=1)
        started = shell.start(*map(local, arguments), env=env)
        started.wait_for("listening" if name == "controller" else "is ready")
        shell.run(*check[1:], env=env)
        return started, env

    for_controller, for_agent = read(shell.folder, postgres.password, tokens)
    (controller, inside), (agent, _) = container("controller", *for_controller), container("first", *for_agent)
    (shell.folder / "hold").touch()
    shell.run("launch", shell.toy_sweep(), "--detach", env=inside)
    eventually((shell.folder / "held").exists)
    agent.process.terminate()
    agent.wait_for("asked to stop")
    (shell.folder / "hold").unlink()
    agent.wait()
    container("second", *for_agent)
    pin = re.search(r"listening on https://\S+(/sha256=\w+)", controller.output)[1]
    operator = {"SWEEP_URL": f"https://127.0.0.1:{port}{pin}", "SWEEP_TOKEN": tokens[1]}
    eventually(lambda: shell.json("status", env=operator)["state"] == "finished")
    assert [(t["state"], t["attempts"]) for t in shell.json("trials", env=inside)] == [("complete", 2), ("complete", 1)]
    assert "operator's token" in shell.run("pause", env=operator | {"SWEEP_TOKEN": tokens[0]}, status=2).stderr
    assert not any(secret in controller.output for secret in (*tokens, postgres.password))
    assert not (shell.folder / "controller" / "sweeps.db").exists()


def test_compose_has_no_default_secret_and_gives_gpus_to_the_gpu_profile(tmp_path):
    given = {"POSTGRES_PASSWORD": "a", "SWEEP_AGENT_TOKEN": "b", "SWEEP_OPERATOR_TOKEN": "c"}
    for missing in given:
        refusal = compose_config(tmp_path, "gpu", **given | {missing: ""})
        assert refusal.returncode and "Put a random one" in refusal.stderr
    agent = YAML(typ="safe").load(compose_config(tmp_path, "gpu", **given).stdout)["services"]["gpu-agent"]
    assert agent["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_the_manifests_follow_kubernetes_schema():
    version = kubernetes_validate.latest_version()
    assert {manifest["kind"] for manifest in manifests()} == {"Secret", "Service", "StatefulSet", "Deployment"}
    for manifest in manifests():
        kubernetes_validate.validate(manifest, version, strict=True)
    broken = next(manifest for manifest in manifests() if manifest["kind"] == "Deployment")
    broken["spec"]["template"]["spec"]["gracePeriod"] = 330
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(broken, version, strict=True)


def copy_as_docker_does(root, lines):
    """Only what .dockerignore lets through is there to copy, and a link is copied as a link."""
    for *sources, target in (line.split() for line in re.findall(r"(?m)^COPY (?:--\S+ )?(.*)", lines)):
        for source in sources:
            assert f"!{Path(source).parts[0]}\n" in (REPOSITORY / ".dockerignore").read_text()
            place = root / target.strip("/") / (Path(source).name if target.endswith("/") else "")
            place.parent.mkdir(parents=True, exist_ok=True)
            if (REPOSITORY / source).is_dir():
                shutil.copytree(REPOSITORY / source, place, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(REPOSITORY / source, place, follow_symlinks=False)


def test_a_wheel_builds_from_exactly_what_the_dockerfile_has_copied_by_then(tmp_path):
    before, install, _ = DOCKERFILE.partition("pip install --no-cache-dir --no-deps /src")
    assert install
    copy_as_docker_does(tmp_path, before)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path / "src"], check=True)
    (wheel,) = tmp_path.glob("src/dist/isosweep-*.whl")
    assert zipfile.ZipFile(wheel).read("isosweep/templates/hubert.yaml") == HUBERT.read_bytes()


def test_the_image_has_every_dependency_and_what_the_manual_offers_in_it():
    listing = re.search(r"python -c '(.*?)'", DOCKERFILE)[1].replace("/src", str(REPOSITORY))
    listed = subprocess.check_output([sys.executable, "-c", listing], text=True).splitlines()
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert set(listed) == {*project["dependencies"], *extras["postgres"], *extras["s3"]}
    assert "g++" in re.search(r"apt-get install (.*)", DOCKERFILE)[1].split()
    assert "/usr/local/nvidia/lib64" in re.search(r"LD_LIBRARY_PATH=(\S+)", DOCKERFILE)[1].split(":")
