"""How tests call a program's functions across processes. Runs in the sandbox, with the standard library only.

Values cross as plain data, so an object that equals everything never meets an expected value.
"""

import json
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import IO, Any

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_AS_TEXT: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
_TYPES = _COLLECTIONS | _AS_TEXT | {kind.__name__: kind for kind in (bool, int, float, str, bytes, dict)}


def pack(value: Any, other: Callable[[Any], Any]) -> Any:
    """`value` as JSON. `other` stands in for what is not plain data."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[pack(key, other), pack(item, other)] for key, item in value.items()]]
    if isinstance(value, type) and value in _TYPES.values():
        return ["type", value.__name__]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [pack(item, other) for item in value]]
    for name, kind in _AS_TEXT.items():
        if isinstance(value, kind):
            return [name, str(value)]
    return ["other", other(value)]


def unpack(packed: Any, other: Callable[[Any], Any]) -> Any:
    if not isinstance(packed, list):
        return packed
    name, content = packed
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](unpack(item, other) for item in content)
    if name == "dict":
        return {unpack(key, other): unpack(item, other) for key, item in content}
    simple = {"int": lambda text: int(text, 16), "bytes": bytes.fromhex, "range": lambda ends: range(*ends)}
    return (_AS_TEXT | simple | {"type": _TYPES.__getitem__, "other": other})[name](content)


def send(stream: IO[str], message: Any) -> None:
    stream.write(json.dumps(message) + "\n")
    stream.flush()


def receive(stream: IO[str]) -> Any:
    if not (line := stream.readline()):
        raise EOFError
    return json.loads(line)
