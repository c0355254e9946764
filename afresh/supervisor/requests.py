"""`afresh stop` and `afresh scale`, as the supervisor receives them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct


class Request(Struct, frozen=True, omit_defaults=True):
    format: Literal[1] = 1
    stop: bool = False
    actors: Annotated[int, Meta(ge=0)] | None = None


def parse_requests(texts: Iterable[bytes]) -> Iterator[Request]:
    for text in texts:
        with contextlib.suppress(msgspec.DecodeError):  # a stray file must not end a run
            yield msgspec.json.decode(text, type=Request)
