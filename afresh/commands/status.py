"""`afresh status`."""

import json
from typing import Annotated

import typer

from afresh.commands.target import RedisUrl, Run, Target


def status(run: Run, as_json: Annotated[bool, typer.Option("--json")] = False, redis: RedisUrl = None) -> None:
    """Show where a run stands."""
    from afresh.monitor.terminal import progress_line

    snapshot = Target(run, redis).status()
    print(json.dumps(snapshot) if as_json else progress_line(snapshot))


COMMANDS = (status,)
