"""Reinforcement learning with verifiable rewards that spends its samples on unsolved problems.

The names here are the public API. Every other module is internal.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from afresh.core.chains import Outcome
    from afresh.core.errors import AfreshError
    from afresh.core.method import Decision, Draw, Method
    from afresh.training import Result, train

# Run from a clone, Python and Ray's workers find this folder before the installed one. The other parts lie beside it.
if not (Path(__file__).parent / "core").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

__all__ = ["AfreshError", "Decision", "Draw", "Method", "Outcome", "Result", "train"]
_HOMES = {
    "AfreshError": "core.errors",
    "Outcome": "core.chains",
    **dict.fromkeys(("Decision", "Draw", "Method"), "core.method"),
    **dict.fromkeys(("Result", "train"), "training"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `afresh --help` stays quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'afresh' has no attribute {name!r}")
    return getattr(import_module(f"afresh.{_HOMES[name]}"), name)
