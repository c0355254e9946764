"""Each part imports only the parts below it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "core": set(),
    "verifiers": {"core"},
    "buffer": {"core"},
    "actors": {"core", "buffer", "verifiers"},
    "learner": {"core", "buffer"},
    "monitor": {"core", "buffer"},
    "methods": {"core", "verifiers"},
}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_go_one_way(part):
    source = "".join(path.read_text() for path in (ROOT / part).rglob("*.py"))
    assert set(re.findall(r"(?:from|import) afresh\.(\w+)", source)) - {part} <= MAY_IMPORT[part]
    assert not re.search(r"(?m)^\s*(from|import) (ray|pickle)\b", source)


def test_the_buffer_and_the_command_line_load_neither_torch_nor_ray():
    program = (
        "import sys, afresh.cli, afresh.buffer.leases, afresh.buffer.batches; print({'torch', 'ray'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
