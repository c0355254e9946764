import json

import pytest
import typer
from typer.testing import CliRunner

from afresh.commands.check import check
from afresh.core.errors import DataError

WITH_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}
ROWS = [
    {"question": "1+1?", "answer": "2", "solution": r"It is \boxed{2}."},
    {"question": "2+2?", "answer": "4", "solution": r"It is \boxed{5}."},
    {"question": "3+3?", "answer": ""},
]


def run(*arguments):
    app = typer.Typer()
    app.command(context_settings=WITH_OVERRIDES)(check)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_json_has_a_line_for_each_row_and_notes_apart(save):
    result = run(save([*ROWS, {"question": "Word?", "answer": "a", "verifier": "exact"}]), "--json")
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {"prompt": "1+1?", "answer": "2", "verifier": "math"},
        {"prompt": "2+2?", "answer": "4", "verifier": "math"},
        {"prompt": "3+3?", "answer": None, "verifier": "math"},
        {"prompt": "Word?", "answer": "a", "verifier": "exact"},
    ]
    assert "empty answers, left out: 1 (rows.jsonl:3)" in result.stderr


def test_empty_prompts_are_counted_and_left_out(save):
    reply_only = {"question": [{"role": "assistant", "content": "4"}], "answer": "4"}
    output = run(save([{"question": " ", "answer": "1"}, reply_only, ROWS[0]])).stdout
    assert "empty prompts, left out: 2 (rows.jsonl:1, rows.jsonl:2)" in output
    assert "The prompt of rows.jsonl:3" in output
    with pytest.raises(DataError, match=r"(?s)No usable problem.*empty prompts"):
        run(save([reply_only]))


def test_json_needs_no_model(save):
    save([{"q": "1+1?", "answer": 2}])
    config = save('[data]\ntrain = "rows.jsonl"\n', "config.toml")
    output = run(config, "--json", "--data.prompt_column", "q").stdout
    assert output == '{"prompt": "1+1?", "answer": "2", "verifier": "math"}\n'


def test_a_config_shows_the_rendered_prompt_lengths_and_failing_solutions(save, tiny_model):
    save([*ROWS, {"question": "x" * 30, "answer": "1"}])
    text = f'[model]\nname = "{tiny_model}"\n[data]\ntrain = "rows.jsonl"\nsystem = "S"\nprefill = "So"\n'
    output = run(save(text, "config.toml"), "--rollout.max_tokens", "1000").stdout
    assert "  | <s>s:S\n  | u:1+1?\n  | a:So\n" in output
    assert "prompt tokens: shortest 16, median 16, 95% 16, longest 16" in output
    assert "over-long prompts (over 24 tokens), left out: 1 (rows.jsonl:4 has 42)" in output
    assert "Reference solutions: 1 of 2 score 1.\n  rows.jsonl:2: score 0" in output


def test_it_fails_when_no_solution_passes(save):
    with pytest.raises(DataError, match="No reference solution scores 1"):
        run(save(ROWS[1:]))


def test_a_rows_unknown_verifier_is_refused_with_its_row(save):
    with pytest.raises(DataError, match=r"rows\.jsonl:2: .*'maths'"):
        run(save([ROWS[0], {**ROWS[0], "verifier": "maths"}]), "--json")


def test_control_characters_do_not_reach_the_terminal(save):
    output = run(save([{"prompt": "\x1b[2J[red]?", "answer": "\x9b1"}]), "--solutions", "0").stdout
    assert r"\x1b[2J[red]?" in output
    assert not {"\x1b", "\x9b"} & set(output)
