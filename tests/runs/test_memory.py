from pathlib import Path
from statistics import median

import psutil
import pytest

from support.runs import REWARDS, is_running

STEPS, MB = 2000, 1 << 20


def object_store_bytes(raylet):
    """The pages of Ray's shared memory that have ever been used, which a leak of objects would raise."""
    files = [path for path in Path(f"/proc/{raylet.pid}/fd").iterdir() if "plasma" in str(path.resolve())]
    return max(path.stat().st_blocks * 512 for path in files)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_memory_is_flat_over_2000_steps(make_run, monkeypatch):
    # Ray frees objects once a second, so the object store's peak would follow the machine's speed.
    monkeypatch.setenv("RAY_free_objects_period_milliseconds", "0")
    learner = {"steps": STEPS + 100, "learning_rate": 1e-5, "groups_per_step": 2}
    run = make_run(learner=learner, verifier={"name": f"{REWARDS}:coin"}, run={"checkpoint_every": 50}).start()
    readings = []
    for step in range(200, STEPS + 1, 100):
        status = run.wait_for(lambda status, step=step: status["step"] >= step)
        named = {each.name(): each for each in run.seen if is_running(each)}
        processes = {
            "actor": psutil.Process(status["actors"][0]["pid"]),
            "learner": psutil.Process(status["learner"]["pid"]),
            "supervisor": psutil.Process(status["pid"]),
            "redis": named.get("redis-server") or named["valkey-server"],
        }
        reading = {name: each.memory_info().rss - each.memory_info().shared for name, each in processes.items()}
        readings.append(reading | {"object store": object_store_bytes(named["raylet"])})
    run.finish().audit()
    early, late = (
        {name: median(each[name] for each in part) / MB for name in part[0]} for part in (readings[2:5], readings[-3:])
    )
    print({name: f"{early[name]:.1f} MB to {late[name]:.1f} MB" for name in early})
    assert all(late[name] - early[name] < max(3, 0.02 * early[name]) for name in early), (early, late)
