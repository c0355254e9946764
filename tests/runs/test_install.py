"""afresh as a user gets it: installed elsewhere, with nothing of the clone in reach."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_the_demo_runs_from_a_wheel(tmp_path, tiny_model):
    call("git", "clone", ROOT, tmp_path / "clone")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "clone")
    shutil.rmtree(tmp_path / "clone")
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    call(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-deps", *tmp_path.glob("*.whl"))
    # The dependencies are this environment's. Its own .pth files, and so its afresh, are not read.
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_paths()["purelib"])
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}

    call(programs / "afresh", "init", "start", **options)
    assert "417" in call(programs / "afresh", "check", "start/config.toml", "--model.name", tiny_model, **options)
    small = ["--model.name", tiny_model, "--learner.steps", 1, "--learner.groups_per_step", 1, "--eval.every", 0]
    assert "Finished at step 1" in call(programs / "afresh", "demo", *small, "--buffer.samples", 64, **options)
    call(programs / "afresh", "report", "runs/demo", **options)
