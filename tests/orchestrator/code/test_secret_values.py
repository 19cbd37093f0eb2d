import json
import shutil

import pytest

from isosweep.code.secret_values import SecretValues
from isosweep.code.shipment import make_shipment
from isosweep.errors import InputError
from isosweep.settings import redacted
from support.folders import git, write
from support.service import sweep

VALUE = "made-up/välue-17"
COMMIT = "5c" * 20


@pytest.fixture
def user(tmp_path, monkeypatch, project):
    for name in ("NETRC", "HF_HOME", "HF_TOKEN_PATH", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def found_in(content, user):
    found = SecretValues.of_launcher(user / "state").find(content if isinstance(content, bytes) else content.encode())
    return found and found[0].name


@pytest.mark.parametrize(
    "name", ["SWEEP_TOKEN", "WANDB_API_KEY", "HF_TOKEN_2", "my_key", "DB_PASS", "MYSQL_PWD", "APIKEY", "CACHE_SECRET"]
)
def test_a_variable_named_like_a_secret_is_found_in_any_spelling_and_masked_in_logs(user, monkeypatch, name):
    assert found_in(VALUE, user) is None
    monkeypatch.setenv(name, f"{VALUE}\n")
    spellings = [VALUE, json.dumps(VALUE), VALUE.encode("utf-16"), "made-up%2Fv%C3%A4lue-17", " " * 2**21 + VALUE]
    assert {found_in(spelling, user) for spelling in spellings} == {f"the value of {name}"}
    assert redacted(f"it is {VALUE}.") == "it is ***."


@pytest.mark.parametrize(
    "name, value",
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "100000000"),
        ("KEYBOARD_LAYOUT", "de-latin1-nodeadkeys"),
        ("CACHE_KEY", COMMIT),
        ("SSH_KEY_PATH", "keys/cluster-2024"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/cloud/account-1.json"),
        ("BEST_KEY", "val/top1_accuracy"),
        ("MODEL_KEY", "resnet50"),
        ("MODEL_KEY", "facebook/wav2vec2-large-960h"),
        ("DATA_KEY", "imagenet-1k"),
        ("S3_KEY", "datasets/2024-01-01/shard-000123.tar"),
        ("LABEL_KEY", "token_type_ids"),
        ("TOKEN_POOLING", "mean_pool"),
        ("START_TOKEN", "start_of_text"),
        ("TOTAL_TOKENS", "300_000_000_000"),
        ("STOP_TOKEN", "<|endoftext|>"),
        ("OPENAI_API_KEY", "your_key_here"),
        ("FIRST_PASS", "1"),
        ("OLDPWD", "/gone/project-2"),
        ("SHOW_PASSWORD", "false"),
        ("POSTGRES_PASSWORD", "postgres"),
    ],
)
def test_values_that_are_no_secret_may_be_shipped_and_logged(user, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert found_in(f"x = '{value}'", user) is None and redacted(value) == value


@pytest.mark.parametrize(
    "name, value",
    [
        ("SERVICE_KEY", "made-up-key-123"),
        ("SERVICE_KEY", "made-up-0123456789"),
        ("SERVICE_KEY", COMMIT[:16]),
        ("SERVICE_KEY", "aB3xQ7eL0uZ5"),
        ("SERVICE_API_KEY", "correct-horse"),
        ("SERVICE_TOKEN", "correct-horse"),
    ],
)
def test_a_value_counts_if_it_is_no_ordinary_name_or_its_variable_is_clearly_a_secrets(user, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert found_in(value, user) == f"the value of {name}"


def test_a_password_that_is_a_word_counts_where_it_is_used_as_one(user, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "swordfish")
    assert found_in("classes = ['swordfish']", user) is None
    assert found_in("connect(password='swordfish')", user) and found_in("redis://a:swordfish@b", user)


@pytest.mark.parametrize(
    "file, text",
    [
        ("state/agent.token", "{}"),
        ("state/operator.token", "{}\n"),
        ("state/controller.json", '{{"database": "postgresql://a:{}@b/c"}}'),
        (".netrc", "machine api.wandb.ai\n  login user\n  password {}\n"),
        (".config/wandb/settings", "[default]\napi_key = {}\n"),
        (".cache/huggingface/token", "{}"),
        ("project/.env", '\ufeffexport HUB_TOKEN="{}" # mine\r\nA=1\r\n'),
    ],
)
def test_the_secrets_in_the_launchers_files_are_known(user, file, text):
    assert found_in("made-up-17", user) is None
    write(user, {file: text.format("made-up-17")})
    assert found_in("made-up-17", user)


def test_the_password_in_a_url_is_known_without_its_escapes(user, monkeypatch):
    monkeypatch.setenv("SWEEP_DB", "postgresql://a:{}@b/c".format("made%40up-17"))
    assert found_in("made@up-17", user) == "the password in SWEEP_DB"


def test_the_projects_commit_is_no_secret_whatever_variable_holds_it(user, project, monkeypatch):
    git(project, "init")
    git(project, "commit", "--allow-empty", "--message", "a")
    (branch,) = (project / ".git/refs/heads").iterdir()
    monkeypatch.setenv("BUILD_KEY", branch.read_text())
    assert found_in(branch.read_text(), user) is None


def test_not_secret_overrules_guesses_but_no_known_secret(user, project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", VALUE)
    guessed = json.dumps({"api_key": COMMIT})
    files = {"data/a.json": guessed, "data/token.txt": "x", "data/known.json": VALUE, "data/b.json": guessed}
    write(project, files | {"other.json": guessed, "train.py": ""})
    shutil.make_archive("old", "zip", base_dir="other.json")
    shutil.make_archive("known", "zip", base_dir="data")
    keys = {"recipe": None, "program": "train.py", "ship_code": True}
    plain, listed = sweep(**keys), sweep(**keys, not_secret=["./data/*", "!b.json", "*.zip"])

    before, after = (make_shipment(spec, None, user / "state").project for spec in (plain, listed))
    assert set(before.files) == {"train.py"}
    assert set(after.files) == {"train.py", "data/a.json", "data/token.txt", "old.zip"}
    without_advice = {name for name, reason in before.left_out.items() if "not_secret" not in reason}
    assert without_advice == {"data/known.json", "known.zip"}
    assert plain.fingerprint == listed.fingerprint


def test_a_broken_pattern_in_not_secret_is_refused():
    with pytest.raises((InputError, ValueError), match="is no pattern"):
        sweep(not_secret="data\\")


def test_no_comment_lets_a_known_secret_be_shipped(user, project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", VALUE)
    write(project, {"train.py": f"\nx = '{VALUE}'  # kingfisher:ignore"})
    with pytest.raises(InputError, match=r"Trials need train.py.*line 2 holds the value of HUB_TOKEN") as error:
        make_shipment(sweep(recipe=None, program="train.py", ship_code=True), None, user / "state")
    assert VALUE not in str(error.value)


@pytest.mark.parametrize(
    "key, keys",
    [
        ("command", lambda value: {"command": ["python", "train.py", f"--hub={value}"]}),
        ("parameters.hub.value", lambda value: {"parameters": {"hub": {"value": value}}}),
    ],
)
def test_a_sweep_that_holds_a_secret_is_refused_also_when_nothing_is_shipped(user, monkeypatch, key, keys):
    monkeypatch.setenv("HUB_TOKEN", VALUE)
    with pytest.raises(InputError, match=rf"^{key} holds the value of HUB_TOKEN.*envvar:NAME"):
        make_shipment(sweep(recipe=None, program="train.py", **keys(VALUE)), None, user)
    assert make_shipment(sweep(recipe=None, program="train.py", **keys("${envvar:HUB_TOKEN}")), None, user) is None
