import os
import pickle
import runpy
import subprocess
import sys

import pytest

from isosweep.code.pickling import pickle_function
from isosweep.code.secret_values import SecretValues
from isosweep.errors import InputError

VALUE = "made-up-value-17"
HEX = "0123456789abcdef" * 2 + "01234567"
READERS = {
    "name": "from os import environ\nf = lambda: environ['PLACE']",
    "bytes": "from os import environb\nf = lambda: environb[b'PLACE'].decode()",
    "getenv": "from os import getenv\nf = lambda: getenv('PLACE')",
    "default": "f = lambda env=os.environ: env['PLACE']",
    "closure": "f = (lambda env: lambda: env['PLACE'])(os.environ)",
    "attribute": "class Settings: env = os.environ\nf = lambda: Settings.env['PLACE']",
    "partial": "f = functools.partial(os.environ.get, 'PLACE')",
    "method": "get = os.environ.__getitem__\nf = lambda: get('PLACE')",
    "view": "items = os.environ.items()\nf = lambda: dict(items)['PLACE']",
}


def pickled(project, source):
    (project / "go.py").write_text(f"import copy, functools, json, os, types\n{source}\n")
    function = runpy.run_path(str(project / "go.py"))["f"]
    return pickle_function(function, False, SecretValues.of_launcher(project)).files["isosweep_function.pkl"]


def test_the_environment_that_a_function_refers_to_is_the_agents(project, monkeypatch):
    monkeypatch.setenv("PLACE", "the launcher")
    pickles = [pickled(project, source) for source in READERS.values()]
    assert not any(b"the launcher" in content for content in pickles)
    code = "import pickle, sys; print([pickle.loads(content)() for content in pickle.load(sys.stdin.buffer)])"
    env = os.environ | {"PLACE": "agent"}
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(pickles), env=env)
    assert output.decode().strip() == str(["agent"] * len(READERS))


@pytest.mark.parametrize(
    "copy",
    [
        "dict(os.environ)",
        "os.environb.copy()",
        "copy.deepcopy(os.environ)",
        "list(os.environ.items())",
        "json.dumps({**os.environ})",
        "types.SimpleNamespace(**os.environ)",
    ],
)
def test_a_copy_of_the_environment_is_refused_by_its_name(project, copy):
    with pytest.raises(InputError, match=r"`saved` holds a copy of this process's environment.*inside the function"):
        pickled(project, f"other, saved = 1, {copy}\ndef g(): return other, saved\nf = lambda: g()")


@pytest.mark.parametrize(
    "source, message",
    [
        ("hub = {'a': [os.environ['HUB_TOKEN']]}\nf = lambda: hub", "`hub` holds the value of HUB_TOKEN"),
        ("def f(hub=os.environ['HUB_TOKEN']): pass", "`hub` holds the value of HUB_TOKEN"),
        (f"f = lambda: '{VALUE}'  # kingfisher:ignore", "holds the value of HUB_TOKEN"),
        (f"def f():\n    wandb.login(key='{HEX}')", r"a W&B key, on line 3 of .*go.py"),
        (f"API_KEY = '{HEX}'\nf = lambda: API_KEY", "seems to hold a key"),
        (f"KEY = '{HEX}'\ndef f(): wandb.login(key=KEY)", "seems to hold a W&B key"),
        (f"mine = '{HEX}'\ndef f(c, a=1, wandb_key=mine): pass", "`wandb_key` seems to hold"),
        (f"def f(*, api_key='{HEX[:9]}' + '{HEX[9:]}'): pass", "`api_key` seems to hold"),
        (f"f = (lambda api_key:\n    lambda: api_key)('{HEX}')", "`api_key` seems to hold"),
        (f"def g(api_key, c): pass\nf = functools.partial(g, '{HEX}')", "seems to hold a key"),
    ],
    ids=range(10),
)
def test_a_function_that_holds_a_secret_is_refused(project, monkeypatch, source, message):
    monkeypatch.setenv("HUB_TOKEN", VALUE)
    with pytest.raises(InputError, match=message) as error:
        pickled(project, source)
    assert VALUE not in str(error.value) and HEX not in str(error.value)


def test_a_default_and_an_enclosed_variable_may_be_a_commit(project):
    source = f"def make(commit):\n    return lambda token=None, rev=commit: (commit, rev)\nf = make('{HEX}')"
    assert pickle.loads(pickled(project, source))() == (HEX, HEX)


def test_a_function_may_hold_a_commit_a_plain_variable_and_a_marked_line(project):
    source = f"path, revision = os.environ['PATH'], '{HEX}'\ndef f():\n    api_key = '{HEX[::-1]}'  # kingfisher:ignore"
    function = pickle.loads(pickled(project, f"{source}\n    return path, revision, api_key"))
    assert function() == (os.environ["PATH"], HEX, HEX[::-1])
