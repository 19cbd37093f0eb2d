"""A trial that deletes or moves folders of models loses no other run's files, and reads back only its own."""

import subprocess
import sys

import pytest

from support.folders import write

START = """
import os, shutil, sys, tempfile, time, types
from pathlib import Path
from isosweep.script import connection
from isosweep.script.huggingface import folders, shutil_patch
from isosweep.script.own_files.owner import program_owner
from isosweep.script.patches.standard_library import redirect_standard_library

private = os.path.abspath("private")
owner = dict(name="trial-0-" + "a" * 16, sweep="s", program="p", private_folder=private, claims_folder=private)
connection.trial_info = lambda: {"owner": {**owner, "started_at": time.time() + 1}}
sys.modules["transformers"] = types.ModuleType("transformers")
shutil_patch.patch_shutil(shutil)
folders.patch_configuration(sys.modules["transformers"])
redirect_standard_library(program_owner())

def save(folder):
    Path(folders.own_folder(folder), "model.safetensors").write_text("own")
    return folder

def load(folder):
    return Path(folder, "model.safetensors").read_text()
"""
OTHERS = [
    "out/best/model.safetensors",
    "best/model.safetensors",
    "old/checkpoint-5/model.safetensors",
    f"runs/a/trial-1-{'b' * 16}/model.safetensors",
]
HABITS = {
    "replaces the best": "shutil.rmtree('best'); found = load(save('best'))",
    "clears first": "shutil.rmtree('old'); os.mkdir('old'); assert not os.listdir('old'); found = load(save('old'))",
    "moves a checkpoint": """
save('out'); save('out/checkpoint-1'); shutil.rmtree('out/best')
found = load(shutil.move('out/checkpoint-1', 'out/best'))""",
    "moves into a new folder": """
shutil.rmtree('best'); os.mkdir('best'); shutil.move(save('new'), 'best'); found = load('best/new')""",
    "renames a folder above": "save('runs/a'); os.rename('runs', 'done'); found = load('done/a')",
    "makes a backup": "shutil.move('runs/a', 'backup'); found = load(save('runs/a'))",
    "saves through a temporary folder": """
shutil.copytree(save(tempfile.mkdtemp(dir=os.getcwd())), 'best', dirs_exist_ok=True); found = load('best')""",
}


@pytest.mark.parametrize("habit", HABITS)
def test_only_the_trials_own_models_are_changed(tmp_path, habit):
    write(tmp_path, {**dict.fromkeys(OTHERS, "another's"), "private/empty": ""})

    subprocess.run([sys.executable, "-c", f"{START}\n{HABITS[habit]}\nassert found == 'own'"], cwd=tmp_path, check=True)

    assert [(tmp_path / name).read_text() for name in OTHERS] == ["another's"] * len(OTHERS)
