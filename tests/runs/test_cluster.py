import json
import os
import shutil

import pytest

from support.cluster import RAY, Cluster
from support.runs import AFRESH, REWARDS, afresh

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("nft"), reason="needs root, iproute2 and nftables"),
]


def nodes(status):
    return sorted(actor["node"] for actor in status["actors"] if actor["rounds"])


def test_a_run_on_a_cluster(make_run, tmp_path):
    """Only the head has the data, the reward function and the run folder."""
    rewards = shutil.copy(REWARDS, tmp_path)
    run = make_run(
        verifier={"name": f"{rewards}:coin"},
        learner={"steps": 10**6, "learning_rate": 1e-5, "groups_per_step": 8, "resources": {"trainer": 1}},
        run={"checkpoint_every": 50},
        cluster={"max_restarts": 0},
    )
    with Cluster(hidden=tmp_path) as cluster:
        here = {"prefix": cluster.on(1), "env": cluster.environment}
        cluster.start_head()
        run.start("--cluster.address", cluster.address, "--cluster.start_seconds", 3, **here).finish(code=1)
        assert "needs 1 CPU, 1 trainer" in run.output and "The cluster has 0 CPU, 0 trainer" in run.output

        cluster.add_node(2, "--num-cpus=2", '--resources={"trainer": 1}')
        first = run.start("--cluster.address", cluster.address, **here).wait_for_steps(5)
        assert (nodes(first), first["learner"]["node"]) == (["10.77.0.2"], "10.77.0.2")

        run.kill()
        cluster.run(2, *AFRESH, "scale", first["run"], 2, check=True)
        run.wait_for(
            lambda _: "Waiting for a place: actor-2 needs 1 CPU" in (run.dir / "run.log").read_text(), attached=False
        )
        cluster.add_node(3, "--num-cpus=1", "--labels=ray.io/market-type=spot")
        run.wait_for(lambda status: nodes(status) == ["10.77.0.2", "10.77.0.3"], attached=False)

        cluster.cut_off(3)
        lost = run.wait_for(lambda status: nodes(status) == ["10.77.0.2"], attached=False)
        last = run.wait_for(lambda status: status["step"] > lost["step"] + 20, attached=False)
        assert (last["generation"], last["learner"]["pid"]) == (first["generation"], first["learner"]["pid"])
        assert json.loads(cluster.run(2, *AFRESH, "status", first["run"], "--json").stdout)["state"] == "running"
        afresh("stop", run.dir)
        run.audit()
        joined = {round["chain"] for round in run.rounds if round["actor"] == "actor-2"}
        assert joined & {group["chain"] for group in run.groups}

        cluster.add_node(4, "--num-cpus=1", '--resources={"trainer": 1}')
        steps = run.status["step"] + 5
        submit = [RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--"]
        job = cluster.run(
            1, *submit, *AFRESH, "train", run.config_file, "--learner.steps", steps, "--learner.workers", 2
        )
        assert f"Finished at step {steps}" in job.stdout, job.stdout + job.stderr
        run.audit()
        assert (run.dir / "model" / "model.safetensors").is_file()
