import runpy
import tomllib
from pathlib import Path

import pytest

import afresh
from afresh.core.config import dump_config, load_config
from afresh.core.errors import ConfigError
from support.redis_server import free_port

BASE = {"model": {"name": "some/model"}, "data": {"train": "some.jsonl"}}
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--learner.step 3", "Did you mean learner.steps?"),
        ("--buffer.learning_rate 1", "Did you mean learner.learning_rate?"),
        ("--lerner.steps 3", "Did you mean learner?"),
        ("--buffer.samples 1", "buffer.samples = 1"),
        ("--buffer.retry_probability 1.5", "less than or equal to 1"),
        ("--buffer.max_staleness -1", "buffer.max_staleness = -1"),
        ("--learner.learning_rate nan", "finite"),
        ("--rollout.temperature 0", "greater than 0"),
        ("--rollout.engine sglang", "'vllm'"),
        ("--rollout.vllm.logprobs_mode raw_logits", "would change the log-probs"),
        ("--rollout.vllm.kv-cache-dtype fp8", "would change the log-probs"),
        ("--rollout.vllm.max_model_len 99", "follows from the data"),
        ("--rollout.engine vllm --rollout.top_p 0.9 --rollout.temperature 0.7", "temperature = 1"),
        ("--rollout.max_actors 2 --rollout.actors 3", "between min_actors"),
        ("--buffer.url localhost:6379", "redis://"),
        ("--learner.steps", "needs a value"),
        ("steps=3", "--learner.steps 20"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(ConfigError) as refusal:
        load_config(BASE, overrides.split())
    assert message in str(refusal.value)


def test_overrides_take_the_type_of_their_setting():
    words = ["--model.name=2026", "--data.prefill", "[1]", "--learner.learning-rate", "1e-5", "--rollout.stop", "</a>"]
    words += ["--data.chat_template", "false", "--rollout.vllm.enforce_eager", "--learner.betas", "[0.8, 0.9]"]
    config = load_config({**BASE, "learner": {"steps": 5}}, [*words, "--learner.steps", "none"])
    assert (config.model.name, config.data.prefill, config.data.chat_template) == ("2026", "[1]", False)
    assert (config.learner.learning_rate, config.learner.betas, config.learner.steps) == (1e-5, (0.8, 0.9), None)
    assert (config.rollout.stop, config.rollout.vllm) == (["</a>"], {"enforce_eager": True})


def test_the_saved_config_loads_again_and_holds_no_secret():
    secrets = ["--buffer.url", "rediss://user:s3cret@host", "--rollout.vllm.hf_token", "s3cret"]
    config = load_config(BASE, [*secrets, "--run.mirror", "ftp://me:s3cret@host/runs"])
    assert "s3cret" not in dump_config(config) + repr(config.buffer)
    plain = load_config(BASE, ["--rollout.stop", '["a", "b"]', "--learner.hours", "2"])
    assert load_config(tomllib.loads(dump_config(plain))) == plain


def test_a_newer_format_is_refused():
    with pytest.raises(ConfigError, match="format 2"):
        load_config({"format": 2, **BASE})


def test_files_are_found_beside_the_config(tmp_path):
    (tmp_path / "some.jsonl").touch()
    (tmp_path / "a.toml").write_text('[model]\nname = "m"\n[data]\ntrain = "some.jsonl"', encoding="utf-8-sig")
    assert load_config(tmp_path / "a.toml").data.train == str(tmp_path / "some.jsonl")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    assert load_config(path).learner.groups_per_step


def test_the_reference_is_current():
    reference = runpy.run_path(str(ROOT / "tests" / "tools" / "config_reference.py"))["reference"]
    assert (ROOT / "docs" / "config.md").read_text() == reference()


@pytest.mark.parametrize("password", ["s3cret", "s3/cret+x", "s3@cret"])
def test_no_part_of_a_redis_password_is_shown(password):
    with pytest.raises(afresh.AfreshError) as refusal:
        afresh.train({**BASE, "buffer": {"url": f"redis://:{password}@127.0.0.1:{free_port()}"}})
    assert "s3" not in str(refusal.value) and "cret" not in str(refusal.value)
