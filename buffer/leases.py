"""The rollout actors' side of the buffer: lease a round, extend the lease, hand the round in."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from afresh.buffer import moves, rule
from afresh.buffer.admission import WINDOW, State, admitted
from afresh.buffer.store import Change, Store, completion_fields
from afresh.core.chains import Chain, Outcome, Rollout, Round, reference_of
from afresh.core.config import BufferConfig
from afresh.core.records import Completion, decode, encode


@dataclass(frozen=True)
class Lease:
    chain: Chain
    token: str
    generation: int
    version: int  # the oldest weights that may serve it


class Leases:
    def __init__(self, store: Store, config: BufferConfig, groups: int, seed: int, actor: str) -> None:
        self._store, self._keys = store, store.keys
        self._config, self._groups, self._seed, self._actor = config, groups, seed, actor

    def lease(self, state: State, version: int, wanted: int, idle: bool = True) -> list[Lease]:
        """Up to `wanted` rounds for an actor at `version`. `idle`: it has none in flight."""
        keys = self._keys
        if state.pinned == version:
            lane, most_leased = (keys.unevaluated, keys.evaluating), 2**31
        else:
            wanted = admitted(state, version, wanted, self._groups, self._config.max_staleness) if state.waiting else 0
            lane, most_leased = (keys.waiting, keys.leased), state.leased + wanted
        if wanted <= 0:
            return []
        token = f"{self._actor}/{secrets.token_hex(8)}"
        decided_on = (state.generation, state.version + (state.training > 0))
        chains = self._store.scripts["lease"](
            keys=[keys.meta, keys.training, *lane, keys.tokens, keys.protected, keys.chains],
            args=[*decided_on, token, version, wanted, most_leased, self._config.lease_seconds, int(idle)],
        )
        return [Lease(decode(chain, Chain), token, state.generation, version) for chain in chains]

    def extend(self, leases: Sequence[Lease]) -> set[str]:
        """Extends the leases, and returns the ids of the chains whose leases are lost."""
        pairs = [word for lease in leases for word in (lease.chain.id, lease.token)]
        keys = [self._keys.tokens, self._keys.leased, self._keys.evaluating]
        return {
            id.decode() for id in self._store.scripts["extend"](keys=keys, args=[self._config.lease_seconds, *pairs])
        }

    def submit(self, lease: Lease, completions: Sequence[Completion], rollouts: Sequence[Rollout]) -> Outcome | None:
        """Hands in a round: `rollouts` are all of it, `completions` those that count.

        Returns None, and changes nothing, if the lease has ended, as it has after a first submit.
        """
        chain, keys = lease.chain, self._keys
        if any(each.oldest_version < lease.version for each in completions):
            raise ValueError(f"Chain {chain.id} was leased at version {lease.version} but has older tokens.")
        change = self._store.change(lease.generation)
        moves.end_lease(change, keys, chain, lease.token)
        if chain.evaluation:
            outcome = None
            moves.close(change, keys, chain, "evaluated")
        else:
            outcome = rule.judge(chain, [each.score for each in completions], self._config, self._seed)
            self._record(change, chain, completions, rollouts, outcome)
        problem = chain.prompt.problem
        report = Round(
            chain.id,
            problem.id,
            chain.rounds + 1,
            outcome,
            problem.prompt,
            [*rollouts],
            self._actor,
            chain.evaluation,
            reference_of(problem),
        )
        change.write("RPUSH", keys.rounds, encode(report))
        return (outcome or Outcome.SOLVED) if self._store.apply(change) else None

    def _record(
        self, change: Change, chain: Chain, completions: Sequence[Completion], all: Sequence[Rollout], outcome: Outcome
    ) -> None:
        keys = self._keys
        version = int(self._store.redis.hget(keys.meta, "version") or 0)
        kept = completions if len(completions) >= 2 else []
        history, stale = rule.without_stale(chain, version, self._config)
        grown = rule.with_round(history, completions, version)
        moves.drop_stale(change, keys, grown, stale)
        if outcome in (Outcome.READY, Outcome.RETRY):
            fields = completion_fields(chain, range(chain.samples, grown.samples))
            for field, completion in zip(fields, kept, strict=True):
                change.write("HSET", keys.completions, field, encode(completion))
        moves.place(change, keys, grown, outcome)

        tokens = sum(rollout.tokens for rollout in all)
        unscored = tokens - sum(each.length for each in kept)
        moves.count(change, keys, rounds=1, samples=len(all), tokens=tokens, tokens_unscored=unscored)
        if kept:
            moves.count(change, keys, **{f"sampling_age:{version - min(each.oldest_version for each in kept)}": 1})
        change.write("LPUSH", keys.accepted, int(outcome is Outcome.READY))
        change.write("LTRIM", keys.accepted, 0, WINDOW - 1)
