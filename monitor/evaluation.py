"""An evaluation's stored results, and its figures."""

from pathlib import Path
from statistics import fmean

from msgspec import Struct

from afresh.core.run_folder import FORMAT, RunFolder, read_versioned, write_json


class Result(Struct, frozen=True):
    """Of one problem. Completions with a verifier error are left out."""

    problem: str
    scores: list[float]
    answers: list[str | None]


class Evaluated(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    step: int
    seconds: float
    tokens: int  # sampled for training by then
    sets: dict[str, list[Result]]

    def pass_at_1(self) -> dict[str, float]:
        """By set. A completion passes with a score of 1."""
        rates = {
            name: [fmean(score == 1 for score in result.scores) for result in results if result.scores]
            for name, results in self.sets.items()
        }
        return {name: fmean(each) for name, each in rates.items() if each}


def evaluation_path(folder: RunFolder, step: int) -> Path:
    return folder.evaluations / f"step-{step:06}.json"


def write_evaluation(folder: RunFolder, evaluated: Evaluated) -> None:
    folder.evaluations.mkdir(exist_ok=True)
    write_json(evaluation_path(folder, evaluated.step), evaluated)


def read_evaluations(folder: RunFolder) -> list[Evaluated]:
    found = [read_versioned(path, Evaluated) for path in folder.evaluations.glob("step-*.json")]
    return sorted(found, key=lambda each: each.step)


def best_step(passes: dict[int, dict[str, float]]) -> int | None:
    """The step with the best pass@1, averaged over the sets; the later of equals."""
    means = {step: fmean(rates.values()) for step, rates in passes.items() if rates}
    return max(means, key=lambda step: (means[step], step), default=None)
