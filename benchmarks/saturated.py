"""The share of problems that give a mixed group once a model has mastered them, with and without CUTS.

python benchmarks/saturated.py runs/demo/model [FOLDER]. The learning rate is 0, so the model stays as it is.
"""

import json
import shutil
import sys
from pathlib import Path

import afresh

TRAIN = Path(afresh.__file__).parent / "demo" / "train.jsonl"
EASIEST = ("step", "add-1")

if __name__ == "__main__":
    folder = Path(sys.argv[2] if len(sys.argv) > 2 else "runs/saturated")
    folder.mkdir(parents=True)
    rows = [line for line in TRAIN.read_text().splitlines() if json.loads(line)["level"] in EASIEST]
    (folder / "easy.jsonl").write_text("\n".join(rows))
    for mode in ("off", "mixed", "solved"):
        settings = {
            "run": {"dir": folder / mode},
            "model": {"name": sys.argv[1]},
            "data": {"train": folder / "easy.jsonl", "prefill": "The answer is"},
            "rollout": {"max_tokens": 4},
            "buffer": {"retry_probability": 0, "stall_rounds": 10_000},
            "learner": {"epochs": 1, "learning_rate": 0, "groups_per_step": len(rows)},
            "cuts": {"mode": mode, "after": 1},
        }
        run = afresh.train(settings).dir
        status = json.loads((run / "status.json").read_text())
        mixed, rounds = status["chains"]["trained"], status["counters"]["rounds"]
        print(f"{mode}: {mixed} mixed groups from {len(rows)} problems, in {rounds} rounds ({mixed / rounds:.1%})")
        for large in ("checkpoints", "model"):
            shutil.rmtree(run / large)
