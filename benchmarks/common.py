"""What the benchmarks share: seeds, runs that are made once, and Markdown tables."""

import json
import os
import platform
import re
import shutil
import sys
import time
from pathlib import Path
from statistics import median

SEEDS = (0, 1, 2)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))


def results_folder(name):
    """The command's first argument, or runs/NAME. What is finished there is not done again."""
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else f"runs/{name}").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def once(path, work):
    """The result of `work`, kept as JSON."""
    if not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def train(settings):
    """Trains from the start, and keeps the run's logs but not its weights. Returns its folder."""
    import afresh

    shutil.rmtree(settings["run"]["dir"], ignore_errors=True)
    result = afresh.train(settings)
    if result.state != "finished":
        sys.exit("Stopped. The same command goes on from this run's start.")
    folder = result.dir
    for large in ("checkpoints", "model"):
        shutil.rmtree(folder / large, ignore_errors=True)
    return folder


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def medians(results):
    """Of dicts with the same keys."""
    return {key: median(each[key] for each in results) for key in results[0]}


def print_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), end="\n\n", flush=True)


def print_hardware():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{CORES} cores of {name[1] if name else platform.machine()}\n", flush=True)
