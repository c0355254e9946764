"""The methods through whole runs."""

import shutil
from collections import Counter

import pytest

from support.chat_server import ChatServer
from support.runs import REWARDS, write_problems

ENGINES = [pytest.param("transformers", marks=pytest.mark.slow), pytest.param("vllm", marks=pytest.mark.vllm)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", ENGINES)
def test_all_three_combine_and_survive_a_resume(make_run, tmp_path, monkeypatch, engine):
    monkeypatch.setenv("MENTOR_KEY", "key-not-for-logs")
    with ChatServer("Hint: try harder") as server:
        run = make_run(
            data={"eval": write_problems(tmp_path / "eval.jsonl", 4, 100)},
            verifier={"name": f"{REWARDS}:rare"},
            rollout={"engine": engine},
            buffer={"samples": 4},
            cuts={"mode": "mixed", "after": 1, "min_probability": 0.0},
            mesh={"prefixes": ["X", "YY"], "strategies": 2, "weight": 0.01},
            mentor={"after_rounds": 1, "endpoint": {"url": server.url, "model": "m", "key_variable": "MENTOR_KEY"}},
            learner={"steps": 80, "learning_rate": 1e-4},  # only about one step in five has a hinted group
        )
        run.start("--learner.steps", 40).finish()
        run.start().finish().audit()
    for round in run.rounds:
        kinds = {(each["text"][:2], each["tags"].get("cuts")) for each in round["rollouts"]}
        assert kinds == {("X\n", None), ("X\n", 1), ("YY", None), ("YY", 1)}
        assert round["prompt"].count("Hint: try harder") == ("parent" in round)
    hinted = Counter(group["version"] for group in run.groups if group["chain"].endswith("+"))
    assert set(hinted.values()) == {1} and min(hinted) < 40 < max(hinted)
    rescued = [line["mentor_rescued"] for line in run.metrics]
    assert rescued == sorted(rescued) and rescued[39] > 0
    assert any(line["method_loss"] > 0 for line in run.metrics)
    assert server.calls[0]["headers"]["Authorization"] == "Bearer key-not-for-logs"
    assert not any(b"key-not-for-logs" in path.read_bytes() for path in run.dir.rglob("*") if path.is_file())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_method_from_the_users_own_file(make_run, tmp_path, engine):
    source = shutil.copy(REWARDS.with_name("own_method.py"), tmp_path / "mine.py")
    run = make_run(
        method={"name": f"{source}:Doubling", "arguments": {"tokens": [5, 6]}},  # "1" and "2"
        verifier={"name": f"{REWARDS}:rare"},
        rollout={"engine": engine},
        learner={"steps": 6},
    )
    run.start().wait_for(lambda status: True)
    source.unlink()
    run.finish().audit()
    assert all(len(round["rollouts"]) == min(8, 2 ** round["number"]) for round in run.rounds)
    assert max(round["number"] for round in run.rounds) > 1
    assert all(set(each["text"][-2:]) <= {"1", "2"} for round in run.rounds for each in round["rollouts"])
    assert [line["own_steps"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_the_policy_as_its_own_mentor_with_cuts_on_solved_rounds(make_run):
    run = make_run(
        mentor={"after_rounds": 1, "max_tokens": 8, "max_share": 1.0, "prompt": "{problem} {attempts}"},
        cuts={"mode": "solved", "after": 0, "min_probability": 0.0},
        verifier={"name": f"{REWARDS}:coin"},
        buffer={"samples": 2},  # a quarter of rounds are all wrong, and a quarter all right
        learner={"steps": 40},
    )
    run.start().finish().audit()
    assert sum(line["mentor_hints"] for line in run.metrics) > 0 < sum(line["cuts_rounds"] for line in run.metrics)
