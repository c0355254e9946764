import pytest

from afresh.buffer.admission import State, admitted
from afresh.buffer.rule import judge, with_round
from afresh.core.chains import Chain, Outcome
from afresh.core.config import BufferConfig
from support.buffers import completion, prompt

ALWAYS, NEVER = BufferConfig(retry_probability=1), BufferConfig(retry_probability=0)


@pytest.mark.parametrize(
    ("best", "scores", "config", "outcome"),
    [
        (None, [0, 1, 0, 0], NEVER, "ready"),
        (None, [0.2, 0.1], NEVER, "ready"),
        (None, [1, 1, 1, 1], ALWAYS, "solved"),
        (None, [0, 0, 0, 0], ALWAYS, "retry"),
        (None, [0, 0, 0, 0], NEVER, "given_up"),
        (None, [0.1] * 7, ALWAYS, "retry"),
        (0, [1, 1, 1, 1], NEVER, "ready"),
        (0.5, [0.5, 0, 0.2], ALWAYS, "retry"),
        (0.5, [0.6, 0], NEVER, "ready"),
        (None, [1], NEVER, "retry"),
    ],
)
def test_the_ngu_rule(best, scores, config, outcome):
    assert judge(Chain("c", prompt(), best=best), scores, config, seed=0) == outcome


def test_a_chain_ends_at_max_rounds():
    config = BufferConfig(retry_probability=1, max_rounds=3)
    outcomes = [judge(Chain("c", prompt(), rounds=done, best=0), [0, 0], config, 0) for done in (1, 2)]
    assert outcomes == [Outcome.RETRY, Outcome.GIVEN_UP]


@pytest.mark.parametrize("p", [0, 0.5, 0.75, 0.9])
def test_a_hopeless_problem_costs_k_over_one_minus_p(p):
    config, samples = BufferConfig(retry_probability=p), 0
    for number in range(4000):
        chain, outcome = Chain(str(number), prompt()), Outcome.RETRY
        while outcome is Outcome.RETRY:
            outcome = judge(chain, [0] * 4, config, seed=7)
            chain = Chain(chain.id, chain.prompt, rounds=chain.rounds + 1, best=0)
            samples += 4
    assert samples / 4000 == pytest.approx(4 / (1 - p), rel=0.04)


def test_the_chain_sums_rewards_but_ranks_scores():
    chain = with_round(Chain("c", prompt()), [completion(0, reward=-0.1), completion(0, reward=0.3)], version=0)
    assert (chain.samples, chain.reward_sum, chain.best) == (2, pytest.approx(0.2), 0)


@pytest.mark.parametrize(
    ("state", "actor_version", "staleness", "rounds"),
    [
        ({}, 5, 4, 12),
        ({}, 5, 0, 4),
        ({"ready": 3, "training": 4, "leased": 4, "acceptance": 0.5}, 5, 4, 6),
        ({}, 3, 4, 4),
        ({}, 2, 4, 0),
        ({"ready": 3, "acceptance": 0.0}, 5, 0, 100),
        ({"ready": 4, "acceptance": 0.0}, 5, 0, 0),
        ({"training": 1}, 4, 1, 0),  # they would be born stale
        ({"open": False}, 5, 4, 0),
    ],
)
def test_admission(state, actor_version, staleness, rounds):
    assert admitted(State(**{"version": 5, "open": True, **state}), actor_version, 100, 4, staleness) == rounds
