"""The Slurm script's own logic, in real bash. Slurm, Ray, Redis and afresh are stand-ins that record their calls."""

import signal

import psutil
import pytest

from afresh.core.config import load_config


def test_starts_a_cluster_and_trains_on_it(sbatch, stand_ins, parse_ray):
    assert sbatch().wait(30) == 0
    train = stand_ins.first("afresh")
    config = load_config(train["arguments"][1], train["arguments"][2:])
    assert (config.run.dir, config.learner.steps) == (str(stand_ins.folder / "runs/a b"), 7)

    rays = {call["arguments"][0]: parse_ray(["ray", *call["arguments"]]) for call in stand_ins.calls("ray")}
    step = stand_ins.first("srun")["arguments"]
    worker = parse_ray(step[step.index("ray") :])
    address = f"node1.invalid:{rays['start']['port']}"
    assert config.cluster.address == worker["address"] == rays["health-check"]["address"] == address
    assert {"--nodes=2", "--ntasks=2", "--exclude=node1"} <= set(step)

    server = dict(line.split(" ", 1) for line in stand_ins.first("redis-server")["stdin"].splitlines())
    assert (
        train["environment"]["AFRESH_REDIS_URL"] == f"redis://:{server['requirepass']}@node1.invalid:{server['port']}"
    )
    assert not stand_ins.calls("scontrol")
    assert not [call["name"] for call in stand_ins.calls() if psutil.pid_exists(call["pid"])]


def test_secrets_are_new_each_time_and_in_no_argument_or_log(sbatch, stand_ins):
    logs = "".join(sbatch().communicate(timeout=30)[1] for _ in range(2))
    environments = [call["environment"] for call in stand_ins.calls("afresh")]
    tokens = {each["RAY_AUTH_TOKEN"] for each in environments}
    passwords = {each["AFRESH_REDIS_URL"].removeprefix("redis://:").partition("@")[0] for each in environments}
    assert [len(secret) for secret in tokens | passwords] == [64] * 4
    assert {call["environment"]["RAY_AUTH_TOKEN"] for call in stand_ins.calls("srun")} == tokens
    shown = logs + str([call["arguments"] for call in stand_ins.calls()])
    assert not [secret for secret in tokens | passwords if secret in shown]


def test_the_time_limit_checkpoints_and_then_requeues(sbatch, stand_ins):
    job = sbatch(AFRESH_EXIT="wait")
    stand_ins.first("afresh")
    job.send_signal(signal.SIGUSR1)
    stand_ins.first("stopping")
    job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == 0
    assert [call["name"] for call in stand_ins.calls()[-2:]] == ["checkpoint", "scontrol"]
    assert stand_ins.first("scontrol")["arguments"] == ["requeue", "42"]


def test_a_failed_run_fails_the_job(sbatch, stand_ins):
    assert sbatch(AFRESH_EXIT="3").wait(30) == 3
    assert not stand_ins.calls("scontrol")


def test_one_node_needs_no_job_step(sbatch, stand_ins):
    assert sbatch(nodes=1).wait(30) == 0
    assert stand_ins.calls("afresh") and not stand_ins.calls("srun")


def test_a_server_that_dies_is_reported(sbatch, stand_ins):
    job = sbatch(BROKEN="redis-server")
    assert "Redis ended while starting" in job.communicate(timeout=30)[1]
    assert job.returncode == 1 and not stand_ins.calls("afresh")


@pytest.mark.parametrize("arguments", [["config.toml"], ["config.toml", "--learner.steps", "7"]])
def test_the_run_folder_is_required(sbatch, stand_ins, arguments):
    assert "Usage" in sbatch(*arguments).communicate(timeout=30)[1]
    assert not stand_ins.calls()
