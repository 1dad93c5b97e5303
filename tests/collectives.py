"""Reads the collectives, and the sizes of arrays, out of a compiled program."""

import math
import re
from typing import NamedTuple

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-start)?\(")
_SHAPE = re.compile(r"\b(?:[a-z]+\d+|pred)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    entries: int
    """The size of the result on one device."""
    loop_depth: int


def array_sizes(text):
    return [math.prod(map(int, filter(None, dims.split(",")))) for dims in _SHAPE.findall(text)]


def collectives(compiled):
    """Return each collective once for each place from which it is reached."""
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))

    def visit(name, depth):
        for line in bodies[name].splitlines():
            if match := _COLLECTIVE.search(line):
                yield Collective(match[2], sum(array_sizes(match[1])), depth)
            for callee in re.findall(r"%[\w.-]+", line.partition(" = ")[2]):
                if callee in bodies:
                    yield from visit(callee, depth + (" while(" in line))

    return list(visit(re.search(r"^ENTRY (%[\w.-]+)", text, re.M)[1], 0))
