"""Every key here is made up, and is put together as the test runs, so that this file holds none."""

import base64
import io
import json
import random
import string
import zipfile
from pathlib import Path

import pytest

import isobatch
import isosweep
from isosweep.code.secret_files import why_secret
from isosweep.code.secret_values import SecretValues

DRAW = random.Random(0)
HEX = DRAW.randbytes(20).hex()
LETTERS = "".join(DRAW.choices(string.ascii_letters, k=36))
BASE64 = base64.b64encode(DRAW.randbytes(3000)).decode()

WITH_A_KEY = [
    f"wandb login {HEX}",
    f"wandb login --relogin --host https://wandb.lab.org local-{HEX}",
    f"ENV WANDB_API_KEY {HEX}",
    f"export WANDB_API_KEY=${{WANDB_API_KEY:-{HEX}}}",
    f'WANDB_API_KEY: str = "{HEX}"',
    f'os.environ["WANDB_API_KEY"] = "{HEX}"',
    f'wandb.login(\n    relogin=True,\n    key="{HEX}",\n)',
    f"parser.add_argument('--wandb-key', type=str, default='{HEX}')",
    f"wandb:\n  project: a\n  key: {HEX}",
    f"- name: WANDB_API_KEY\n  value: {HEX}",
    f"log:\n  wandb:\n    tags:\n      - a\n\n    key: {HEX}",
    f'{{"wandb": {{"project": "a", "key": "{HEX}"}}}}',
    f'KEY = "{HEX}"\nwandb.login(key=KEY)',
    f'mine: str = (\n    "{HEX}"\n)\nos.environ["WANDB_API_KEY"] = mine',
    f'K={HEX}\nwandb login "${{K}}"',
    f'os.environ["WANDB_API_KEY"] = (\n    "{HEX}"\n)',
    f'os.environ.setdefault(\n    "WANDB_API_KEY",\n    "{HEX}",\n)',
    f'os.getenv("HUB_TOKEN") or "{HEX}"',
    f'add_argument(\n    "--api_key",\n    type=str,\n    default="{HEX}",\n)',
    f'WANDB_API\t\t= "{HEX}"',
    f'{{"Authorization": "Bearer {HEX}"}}',
    f'{{"access_token": "{HEX[:32]}"}}',
    f"export BOT_TOKEN={HEX[:32]}",
    f"SWEEP_TOKEN={HEX}01234567 sweep agent",
    f"Experiment(api_key='{HEX[:25]}')",
    f"export PGPASSWORD={HEX[:10]}",
    f"postgresql://sweep:{HEX[:10]}@localhost/sweeps",
    f"storage = 'mysql+pymysql://optuna:{HEX[:10]}@db/study'",
    f"login('hf_{LETTERS[:34]}')",
    f"git clone https://ghp_{HEX[:6]}{LETTERS[:30]}@github.com/a/b",
    "-----BEGIN {0}-----\n{1}\n-----END {0}-----".format("PRIVATE KEY", BASE64),
]
HARMLESS = [
    f'from_pretrained("a/b", revision="{HEX}", token=True)',
    f"wandb login && git checkout {HEX}",
    f"wandb.login(key=key); commit = '{HEX}'",
    f"pip install git+https://github.com/wandb/wandb@{HEX}",
    f"wandb:\n  project: a\n  commit: {HEX}",
    f"wandb:\n  project: a\ncache:\n  key: {HEX}",
    f"log:\n  wandb:\n    project: a\n  data:\n    key: {HEX}\n  key: {HEX}",
    f"wandb_cache_key = '{HEX}'",
    f"f(wandb_key=key, commit='{HEX}')",
    f'revision = "{HEX}"\n# Load the token revision.\nf(token, revision)\nwandb.login(key=key)',
    f'KEY = "{HEX}"  # kingfisher:ignore\nwandb.login(key=KEY)',
    f'[{{"is_key_frame": true, "token": "{HEX[:32]}", "sample_token": "{HEX[8:]}"}}]',
    f'scene_token = "{HEX[:32]}"',
    f"token\t{HEX}\n1,secret,{HEX[:32]}",
    "self.cls_token = get2dsincosposembed2d\nsecret = decode2bytes2plaintext",
    "password = args.password2",
    f"export WANDB_GIT_COMMIT={HEX}",
    f"tokenizer_revision = cache_key = '{HEX}'",
    f"mistral_md5 = '{HEX[:32]}'",
    f"secretstorage==3 --hash=sha256:{HEX}{HEX[:24]}",
    'f(key="val_loss", token="<pad>", pad_token="<|reserved_special_token_250|>")',
    "token = Wav2Vec2PhonemeCTCTokenizer(vocabulary)",
    'api_key = os.environ["X_KEY"]',
    f"WANDB_API_KEY=your_key_here WANDB_API_KEY={'x' * 40} WANDB_API_KEY={'0' * 40}",
    "postgresql://user:password@db/a postgresql://sweep:${PASSWORD}@db/a",
    f"api_key = '{HEX}'  # kingfisher:ignore",
]


def judged(name, content):
    return why_secret(name, content, SecretValues([]))


def notebook(source="", output=None):
    cell = {"cell_type": "code", "source": source.splitlines(keepends=True), "outputs": [output] if output else []}
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "A title"}, cell]}, indent=1).encode()


@pytest.mark.parametrize("text", WITH_A_KEY, ids=range(len(WITH_A_KEY)))
def test_a_key_is_found_in_a_file_a_cell_and_an_output_and_is_not_quoted(text):
    reasons = [
        judged("a.sh", f"\n\n{text}\n".encode()),
        judged("a.ps1", f"{text}\n".replace("\n", "\r\n").encode("utf-16")),
        judged("a.ipynb", notebook(text)),
        judged("a.ipynb", notebook(output={"output_type": "stream", "text": [f"\x1b[31m{text}\x1b[0m"]})),
    ]
    assert all(reasons), reasons
    assert reasons[0].startswith("its line") and "of its cell 2 seems" in reasons[2] and "2's output" in reasons[3]
    assert not any(HEX[:10] in reason or LETTERS[:10] in reason for reason in reasons)


@pytest.mark.parametrize("text", HARMLESS, ids=range(len(HARMLESS)))
def test_hashes_names_and_placeholders_are_no_keys(text):
    assert judged("a.py", f"{text}\n".encode()) is None
    assert judged("a.ipynb", notebook(text, {"data": {"image/png": BASE64}})) is None


@pytest.mark.parametrize("name, line", [("a.yaml", "  password: {}"), ("a.ini", "db_password = {}  ; mine")])
def test_a_password_in_a_settings_file_needs_no_quotes(name, line):
    assert "seems to hold a password" in judged(name, line.format(f"Tr0{LETTERS[:9]}").encode())
    for harmless in ("null", "${oc.env:PASSWORD1}", "!ENV PASSWORD_1", "/run/secrets/db1", "changeme"):
        assert judged(name, line.format(harmless).encode()) is None


def test_a_constant_that_is_used_as_a_key_is_reported_on_its_own_line():
    assert judged("a.py", f"\nK = '{HEX}'\n\nlogin(key=K)\n".encode()).startswith("its line 2 ")


def test_a_key_is_found_late_in_a_file_in_a_damaged_notebook_and_in_an_archive():
    line = f"wandb login {HEX}\n".encode()
    assert judged("a.sh", b"true\n" * 500_000 + line).startswith("its line 500001 seems to hold a W&B key")
    assert "a W&B key" in judged("a.ipynb", notebook(line.decode())[:-5])
    for content, is_found in [(line, True), (b"wandb login\n", False)]:
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("old/run.sh", content * 9)
        assert ("old/run.sh" in str(judged("code.zip", stream.getvalue()))) == is_found
    assert judged("damaged.tar.gz", b"\x1f\x8b not really") is None


def test_our_own_packages_hold_nothing_that_looks_like_a_key():
    folders = [Path(package.__file__).parent for package in (isosweep, isobatch)]
    files = [file for folder in folders for pattern in ("*.py", "*.y*ml") for file in folder.rglob(pattern)]
    assert len(files) > 100 and [file for file in files if judged(file.name, file.read_bytes())] == []
