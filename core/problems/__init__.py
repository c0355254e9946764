"""The user's problem files, as problems and as prompts."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afresh.core.config import DataConfig
from afresh.core.errors import DataError
from afresh.core.prompts import Renderer
from afresh.core.records import Problem, Prompt, encode


@dataclass(frozen=True)
class Dataset:
    train: list[Prompt]
    eval: dict[str, list[Prompt]]
    notes: list[str]
    fingerprint: str


def read_problems(source: str, data: DataConfig | None = None, require_prompt: bool = True) -> list[Problem]:
    data, path = data or DataConfig(train=source), Path(source)
    if not path.is_file():
        raise DataError(f"{source} does not exist.")
    if path.suffix == ".parquet":
        import pyarrow.parquet

        rows = pyarrow.parquet.read_table(path).to_pylist()
    else:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    return [_problem(f"{path.name}:{number}", row, data, require_prompt) for number, row in enumerate(rows, 1)]


def _problem(id: str, row: dict[str, Any], data: DataConfig, require_prompt: bool) -> Problem:
    names = (data.prompt_column, "prompt", "messages", "question", "problem")
    prompt = next((row.pop(name) for name in names if name in row), "")
    if require_prompt and not prompt:
        raise DataError(f"{id} has no prompt.")
    names = (data.answer_column, "answer", "ground_truth", "solution")
    answer = next((str(row[name]) for name in names if name in row), row.get("reward_model", {}).get("ground_truth"))
    solution = row.get("solution") if "answer" in row else None
    if answer and "####" in answer:
        solution, answer = answer, answer.rpartition("####")[2].strip()
    return Problem(id, prompt, answer, row.get("verifier"), solution, row)


def load_dataset(
    data: DataConfig, tokenizer: Any, max_prompt_tokens: int | None, seed: int = 0, needs_answer: bool = True
) -> Dataset:
    renderer = Renderer(tokenizer, data)
    train = list(renderer.prompts(read_problems(data.train, data)))
    held_out = {"eval": list(renderer.prompts(read_problems(data.eval, data)))} if data.eval else {}
    fingerprint = hashlib.sha256(encode([(prompt.ids, prompt.problem.answer) for prompt in train])).hexdigest()
    return Dataset(train, held_out, [f"train: {len(train)} problems"], fingerprint)
