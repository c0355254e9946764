import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from afresh.commands.grade import grade
from afresh.core.errors import AfreshError

ROWS = [
    {"answer": "12", "completion": "The answer is 12.", "correct": True},
    {"answer": "12", "completion": "\\boxed{\x1b[2J13}", "correct": True},
    {"answer": "7", "completion": "7.0", "correct": False},
    {"answer": "7", "completion": "", "correct": False},
    {"answer": None, "completion": "7"},
]


@pytest.fixture
def run(write):
    app = typer.Typer()
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(grade)

    def run(rows, *arguments):
        file = write("\n".join(map(json.dumps, rows)), "rows.jsonl")
        return CliRunner().invoke(app, [str(file), *arguments], catch_exceptions=False).stdout

    return run


def scores(output):
    return [json.loads(line)["score"] for line in output.splitlines()]


def test_the_summary_counts_both_kinds_of_fault(run):
    output = run(ROWS)
    assert "False accepts: 1 of 2" in output and "False rejects: 1 of 2" in output and "Verifier errors: 1" in output
    assert "rows.jsonl:2" in output and "\x1b" not in output


def test_json_has_a_line_for_each_row_in_order(run):
    assert scores(run(ROWS * 10, "--json", "--verifier.workers", "2")) == [1, 0, 1, 0, None] * 10
    assert scores(run(ROWS, "--verifier", "exact", "--json")) == [1, 0, 0, 0, None]


def test_a_config_gives_the_function_which_never_sees_the_label(run, write):
    write("def f(completion, **columns): return len(completion) > 5 and 'correct' not in columns")
    config = write('[verifier]\nname = "reward.py:f"', "config.toml")
    assert scores(run(ROWS, "--config", str(config), "--json")) == [1, 1, 0, 0, 0]


def test_aquas_correct_column_is_no_label(run):
    row = {"question": "?", "options": ["A)1", "B)2"], "correct": "B", "completion": "Answer: 2"}
    assert scores(run([row], "--json")) == [1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "1"}, "no `completion` column"),
        ({"answer": "1", "completion": "1", "correct": "maybe"}, "true or false"),
        ({"answer": "1", "completion": ["1", "2"]}, "must be text"),
        ({"completion": "1"}, "No row could be graded"),
    ],
)
def test_bad_files(run, row, message):
    with pytest.raises(AfreshError, match=message):
        run([row])


@pytest.mark.parametrize("command", [["grade"], ["check", "--json"]])
def test_the_installed_command_imports_neither_torch_nor_ray(write, command):
    file = write(json.dumps({"prompt": "5 + 7?", **ROWS[0]}), "rows.jsonl")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}  # the workers inherit it
    program = Path(sys.executable).with_name("afresh")
    done = subprocess.run([program, *command, file], env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert imported & {"afresh", "torch", "ray", "transformers", "sympy"} == {"afresh"}
