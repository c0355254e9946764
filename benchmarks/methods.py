"""Each method's example against the same config with no method, at an equal budget of samples.

python benchmarks/methods.py [FOLDER]. Finished runs in FOLDER are not made again.
"""

import json
import shutil
import sys
import tomllib
from pathlib import Path
from statistics import fmean

import afresh

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = (0, 1, 2)


def run(method, seed, folder):
    config = tomllib.loads((EXAMPLES / f"{method or 'cuts'}.toml").read_text())
    if not method:
        del config["cuts"]
    place = folder / f"{method or 'ngu'}-{seed}"
    config["run"] = {"dir": place, "seed": seed}
    config["data"] |= {name: EXAMPLES / config["data"][name] for name in ("train", "eval")}
    if not (place / "done").exists():
        afresh.train(config)
        for large in ("checkpoints", "model"):
            shutil.rmtree(place / large)
        (place / "done").touch()
    status = json.loads((place / "status.json").read_text())
    metrics = [json.loads(line) for line in (place / "metrics.jsonl").read_text().splitlines()]
    mixed = sum((line["mixed"] or 0) * line["rounds"] for line in metrics) / sum(line["rounds"] for line in metrics)
    return status["evaluations"][str(status["step"])]["eval"], status["step"], mixed


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/methods").absolute()
    methods = (None, "cuts", "mentor", "mesh")
    results = {(method, seed): run(method, seed, folder) for seed in SEEDS for method in methods}
    print("| method | held-out pass@1, by seed | mean | steps | mixed rounds |\n|---|---|---|---|---|")
    for method in methods:
        passes, steps, mixed = zip(*(results[method, seed] for seed in SEEDS), strict=True)
        by_seed = ", ".join(f"{each:.2f}" for each in passes)
        print(
            f"| {method or 'NGU alone'} | {by_seed} | {fmean(passes):.2f} | {fmean(steps):.0f} | {fmean(mixed):.0%} |"
        )
