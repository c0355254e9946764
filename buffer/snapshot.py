"""The buffer's part of a checkpoint."""

from collections.abc import Callable

from msgspec import Struct

from afresh.buffer import moves
from afresh.buffer.store import Change, Store, Superseded, numbers
from afresh.core.chains import Chain, Outcome, Round
from afresh.core.records import Completion, decode, encode


class Snapshot(Struct, frozen=True):
    """The default is a run that has not started."""

    version: int = 0
    counters: dict[str, int] = {}  # with the data position
    waiting: list[Chain] = []  # leased ones too
    ready: list[Chain] = []
    completions: dict[str, Completion] = {}
    accepted: list[int] = []


def take_snapshot(store: Store, generation: int, log: Callable[[list[Round]], object] = len) -> Snapshot:
    """The buffer at one instant, between a commit and the next pull. `log` gets the reports up to that instant."""
    keys = store.keys
    reads = store.redis.pipeline().hgetall(keys.meta).hgetall(keys.counters).hvals(keys.chains)
    reads.zrange(keys.ready, 0, -1).hgetall(keys.completions).lrange(keys.accepted, 0, -1).llen(keys.training)
    reads.lrange(keys.rounds, 0, -1).delete(keys.rounds)
    meta, counters, stored, ready_ids, completions, accepted, training, rounds, _ = reads.execute()
    if numbers(meta).get("generation") != generation:
        raise Superseded(f"the buffer has left generation {generation}")
    if training:
        raise ValueError(f"A snapshot is taken between steps, but {training} groups are training.")
    log([decode(data, Round) for data in rounds])
    chains = [chain for chain in (decode(data, Chain) for data in stored) if not chain.evaluation]
    ready = {id.decode() for id in ready_ids}
    return Snapshot(
        version=numbers(meta)["version"],
        counters=numbers(counters),
        waiting=[chain for chain in chains if chain.id not in ready],
        ready=[chain for chain in chains if chain.id in ready],
        completions={field.decode(): decode(data, Completion) for field, data in completions.items()},
        accepted=[int(each) for each in accepted],
    )


def restore_snapshot(store: Store, snapshot: Snapshot, generation: int) -> None:
    """Replaces the buffer at one instant, with leasing closed."""
    keys, change = store.keys, Change()
    change.write("DEL", *keys.working)
    change.write("HSET", keys.meta, "generation", generation, "version", snapshot.version, "protections", 0)
    moves.count(change, keys, **snapshot.counters)
    for outcome, chains in ((Outcome.RETRY, snapshot.waiting), (Outcome.READY, snapshot.ready)):
        for chain in chains:
            moves.place(change, keys, chain, outcome)
    for field, completion in snapshot.completions.items():
        change.write("HSET", keys.completions, field, encode(completion))
    if snapshot.accepted:
        change.write("RPUSH", keys.accepted, *snapshot.accepted)
    writes = store.redis.pipeline()
    for command in change.writes:
        writes.execute_command(*command)
    writes.execute()
