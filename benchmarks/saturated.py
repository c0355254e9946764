"""The share of problems that give a mixed group once a model has mastered them, with and without CUTS.

python benchmarks/saturated.py FOLDER MODEL, with the demo's trained model. The learning rate is 0.
"""

import json
import sys
from pathlib import Path

from common import print_table, results_folder, train

import afresh

TRAIN = Path(afresh.__file__).parent / "demo" / "train.jsonl"
EASIEST = ("step", "add-1")


def row(folder, model, problems, mode):
    settings = {
        "run": {"dir": folder / mode},
        "model": {"name": model},
        "data": {"train": folder / "easy.jsonl", "prefill": "The answer is"},
        "rollout": {"max_tokens": 4},
        "buffer": {"retry_probability": 0, "stall_rounds": 10_000},
        "learner": {"epochs": 1, "learning_rate": 0, "groups_per_step": problems},
        "cuts": {"mode": mode, "after": 1},
    }
    status = json.loads((train(settings) / "status.json").read_text())
    mixed, rounds = status["chains"]["trained"], status["counters"]["rounds"]
    return [mode, problems, rounds, mixed, f"{mixed / rounds:.1%}"]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    folder = results_folder("saturated")
    easy = [line for line in TRAIN.read_text().splitlines() if json.loads(line)["level"] in EASIEST]
    (folder / "easy.jsonl").write_text("\n".join(easy))
    rows = [row(folder, sys.argv[2], len(easy), mode) for mode in ("off", "mixed", "solved")]
    print_table(["cuts.mode", "problems", "rounds", "mixed groups", "share of rounds"], rows)
