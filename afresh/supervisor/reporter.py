"""Gathers the run's status from the supervisor's parts."""

import contextlib
import os
import time
from typing import Any

import redis

from afresh.buffer.admission import useful_rounds
from afresh.monitor.evaluation import best_step
from afresh.monitor.status import Status, buffer_figures, publish_status
from afresh.supervisor.parts import Parts
from afresh.supervisor.upkeep import Upkeep


class Reporter:
    def __init__(self, parts: Parts, upkeep: Upkeep) -> None:
        self._parts, self._upkeep, self._config = parts, upkeep, parts.plan.config
        self._buffer: Status = {"chains": {}, "staleness": {}, "acceptance": 1.0, "counters": {}}

    def progress(self, epochs: bool = True) -> float:
        """The share of the run that is done, by the nearest of its ends."""
        learner, totals = self._config.learner, self.totals()
        ends = [
            (self._upkeep.state.version, learner.steps),
            (totals["samples"], learner.samples),
            (self._parts.clock.seconds / 3600, learner.hours),
            (totals["epoch"], learner.last_epoch if epochs else None),
        ]
        return float(max((done / end for done, end in ends if end), default=0.0))

    def totals(self) -> dict[str, Any]:
        state, counters = self._upkeep.state, self._upkeep.counters
        return {
            "epoch": self._parts.feeder.epoch(unstarted=state.waiting + state.leased + state.ready + state.training),
            **{name: counters.get(name, 0) for name in ("samples", "tokens", "tokens_stale", "reopened")},
        }

    def report(self, state: str | None = None, error: str | None = None) -> None:
        parts, upkeep = self._parts, self._upkeep
        if upkeep.control and not state:
            self._buffer = buffer_figures(parts.store)
        workers = [upkeep.beats.get(name) for name in parts.learners.names] if parts.learners.running else []
        status = {
            "run": parts.record.id,
            "state": state or self._state(),
            "error": error,
            "time": time.time(),
            "pid": os.getpid(),
            "generation": parts.record.generation,
            "step": upkeep.state.version,
            "steps": self._config.learner.steps,
            "progress": min(1.0, self.progress()),
            "seconds": parts.clock.seconds,
            "max_staleness": self._config.buffer.max_staleness,
            "learner": {
                "pid": parts.learners.pids[0] if parts.learners.pids else None,
                "pids": parts.learners.pids,
                "node": workers[0].node if workers and workers[0] else None,
                "stage": parts.clock.stage,
                "seconds": parts.clock.spent(),
            },
            "actors_wanted": parts.fleet.target,
            "actors": [self._actor(member.name, member.stage) for member in parts.fleet.members],
            **self._buffer,
            "useful_rounds": min(1e6, useful_rounds(self._buffer["acceptance"], self._config.learner.groups_per_step)),
            "metrics": parts.books.last,
            "evaluations": {str(step): rates for step, rates in sorted(parts.evaluator.passes.items())},
            "set_aside": parts.record.set_aside,
            "dashboard": None,
        }
        publish_status(status, parts.folder, parts.store)

    def finish(self, state: str, error: str | None) -> None:
        """The last status, the last mirroring, and an empty buffer: the checkpoint holds all that counts."""
        parts = self._parts
        self.report(state, error)
        with contextlib.suppress(redis.RedisError):
            parts.store.redis.delete(*set(parts.store.keys.all) - {parts.store.keys.status})
        parts.saver.changed()
        while parts.saver.busy:
            parts.saver.tick(keep={best_step(parts.evaluator.passes), parts.evaluator.pinned})
            time.sleep(0.01)

    def _state(self) -> str:
        if self._upkeep.stop_requested:
            return "stopping"
        if not self._upkeep.control:
            return "recovering" if self._parts.clock.stage == "recovering" else "starting"
        return "running"

    def _actor(self, name: str, stage: str) -> dict[str, Any]:
        beat = self._upkeep.beats.get(name)
        shown = (
            "pid",
            "node",
            "version",
            "rounds",
            "in_flight",
            "capacity",
            "tokens",
            "idle_seconds",
            "refused_seconds",
            "sync_seconds",
        )
        return {"name": name, "state": stage, **{field: getattr(beat, field, None) for field in shown}}
