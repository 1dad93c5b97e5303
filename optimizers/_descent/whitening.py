"""Where pickles of format 2 look for the factors of tiles. `migrate_state` reads these."""

from typing import Any, NamedTuple


class Factors(NamedTuple):
    left: Any
    right: Any


class NoFactors(NamedTuple):
    pass
