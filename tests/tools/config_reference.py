"""Prints docs/config.md from the config's types."""

import json
from typing import get_args, get_origin

from pydantic import BaseModel

from afresh.core.config import Config

HEAD = """# Settings

A config is a TOML file with these sections. Override any setting after the config's name: `--learner.steps 20`,
`--rollout.stop '["</answer>"]'`, or `--learner.steps none` to unset an optional one. Input files are looked for beside
the config and then in the working directory; `run.dir` is relative to the working directory.

This page is generated: `python tests/tools/config_reference.py > docs/config.md`.
"""


def nested(annotation):
    """The section inside a setting, and how its keys are reached."""
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind, {dict: ".NAME.", list: "[]."}.get(get_origin(annotation), ".")
    return None, ""


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        inner, joint = nested(field.annotation)
        if field.description:
            yield f"| `{prefix}{name}` | {shown(field)} | {' '.join(field.description.split())} |"
        if inner:
            yield from rows(inner, f"{prefix}{name}{joint}")


def shown(field):
    if field.is_required():
        return "required"
    if field.default is None or isinstance(field.default, BaseModel):
        return ""
    text = json.dumps(field.default)
    return f"`{text}`" if len(text) < 40 else "built in"


def reference():
    tables = (
        "\n".join([f"\n## [{name}]\n", "| setting | default | meaning |", "|---|---|---|", *rows(field.annotation), ""])
        for name, field in Config.model_fields.items()
    )
    return HEAD + "".join(tables)


if __name__ == "__main__":
    print(reference(), end="")
