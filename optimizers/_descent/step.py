"""Where pickles of format 2 look for the state of descent. `migrate_state` reads these."""

from typing import Any, NamedTuple


class StackState(NamedTuple):
    lengths: Any
    travel: Any
    usual_size: Any
    momentum: Any
    factors: Any


class DescentState(NamedTuple):
    steps: Any
    gain: Any
    stacks: list[StackState]
