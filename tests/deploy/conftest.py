import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.redis_server import until

STAND_IN = Path(__file__).with_name("stand_in.py")


class StandIns:
    """Programs that only record how they were called, first on PATH. See stand_in.py."""

    def __init__(self, folder):
        self.folder, self._log = folder, folder / "calls.jsonl"
        self._log.touch()
        (folder / "bin").mkdir()
        for name in ("afresh", "python", "ray", "redis-server", "scontrol", "srun"):
            program = folder / "bin" / name
            program.write_text(f"#!{sys.executable} -IS\n{STAND_IN.read_text()}")
            program.chmod(0o755)
        self._started = []

    def start(self, command, **variables):
        path = f"{self.folder / 'bin'}:{os.environ['PATH']}"
        environment = {"PATH": path, "HOME": str(self.folder), "CALLS": str(self._log), **variables}
        self._started.append(
            subprocess.Popen(command, env=environment, cwd=self.folder, stderr=subprocess.PIPE, text=True)
        )
        return self._started[-1]

    def calls(self, name=None):
        calls = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [call for call in calls if name in (None, call["name"])]

    def first(self, name):
        return until(lambda: self.calls(name), 30, name)[0]

    def close(self):
        for process in self._started:
            process.terminate()
            process.communicate(timeout=30)


@pytest.fixture
def stand_ins(tmp_path):
    programs = StandIns(tmp_path)
    yield programs
    programs.close()


@pytest.fixture
def deploy(pytestconfig):
    return pytestconfig.rootpath / "deploy"


@pytest.fixture
def services(deploy):
    return yaml.safe_load((deploy / "compose/compose.yaml").read_text())["services"]


@pytest.fixture
def ray_job(deploy):
    return yaml.safe_load((deploy / "kuberay/rayjob.yaml").read_text())


@pytest.fixture
def redis_pod(deploy):
    return next(yaml.safe_load_all((deploy / "kuberay/redis.yaml").read_text()))["spec"]["template"]


@pytest.fixture
def sbatch(deploy, stand_ins, pytestconfig):
    """Starts the Slurm script as Slurm would, on the stand-ins."""

    def start(*arguments, nodes=3, **variables):
        arguments = arguments or (pytestconfig.rootpath / "examples/gsm8k.toml", "runs/a b", "--learner.steps", "7")
        slurm = {"SLURM_JOB_ID": "42", "SLURM_JOB_NUM_NODES": str(nodes), "SLURMD_NODENAME": "node1"}
        script = deploy / "slurm/train.sbatch"
        return stand_ins.start([script, *arguments], AFRESH_HEAD_HOST="node1.invalid", **slurm, **variables)

    return start


@pytest.fixture
def parse_ray():
    """Parses a `ray` command line with Ray's own parser, and runs nothing."""
    from ray.scripts.scripts import cli

    def parse(words):
        assert words[0] == "ray"
        return cli.commands[words[1]].make_context(words[1], list(words[2:])).params

    return parse
