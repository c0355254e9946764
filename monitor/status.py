"""One snapshot of a run, which feeds every view."""

import contextlib
from collections import Counter
from typing import Any

import msgspec

from afresh.buffer.control import chain_counts
from afresh.buffer.store import UNREACHABLE, Store
from afresh.core.errors import AfreshError
from afresh.core.run_folder import FORMAT, RunFolder, read_versioned, write_json

ENDED = ("finished", "stopped", "stalled", "failed", "interrupted")
_MOST_READY = 5000
_KEPT_SECONDS = 7 * 24 * 3600

Status = dict[str, Any]


def buffer_figures(store: Store) -> Status:
    state, counters = store.state_and_counters()
    ready = store.chains(store.redis.zrange(store.keys.ready, 0, _MOST_READY))
    ages = Counter(state.version - held.oldest_version for chain in ready for held in chain.held)
    return {
        "chains": chain_counts(store),
        "staleness": {str(age): count for age, count in sorted(ages.items())},
        "acceptance": state.acceptance,
        "counters": counters,
    }


def publish_status(status: Status, folder: RunFolder, store: Store) -> None:
    """Neither a full disk nor a lost Redis keeps the other from being written."""
    status = {"format": FORMAT, **status}
    with contextlib.suppress(OSError):
        write_json(folder.status, status, durable=False)
    with contextlib.suppress(*UNREACHABLE):
        store.redis.set(store.keys.status, msgspec.json.encode(status), ex=_KEPT_SECONDS)


def status_from_folder(folder: RunFolder) -> Status:
    live = folder.is_live()
    status = (
        read_versioned(folder.status, dict[str, Any]) if folder.status.exists() else {"state": "starting", "step": 0}
    )
    return _as_it_is(status, live)


def status_from_redis(store: Store, run_id: str) -> Status:
    stored = store.redis.get(store.keys.status)
    if not stored:
        raise AfreshError(f"This Redis holds no run with the id {run_id}.")
    return _as_it_is(msgspec.json.decode(stored), live=bool(store.redis.exists(store.keys.supervised)))


def _as_it_is(status: Status, live: bool) -> Status:
    return status if live or status["state"] in ENDED else {**status, "state": "interrupted"}
