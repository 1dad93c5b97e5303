"""settings.json: who runs on each task, where its sweep starts, and every trial so far."""

import json
import math
import re
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("settings.json")

Settings = dict[str, Any]
# "settings", "steps", and "score": the task's first score at the end, or None if not finite.
Trial = dict[str, Any]


def lineup(task: str) -> list[str]:
    return list(_load()[task])


def start(task: str, contestant: str) -> Settings:
    return _load()[task][contestant]["start"]


def trials(task: str, contestant: str) -> list[Trial]:
    return _load()[task][contestant]["trials"]


def best(task: str, contestant: str) -> Settings:
    """Return the settings of the best trial, or the starting ones if there has been none."""
    scored = [trial for trial in trials(task, contestant) if trial["score"] is not None]
    if not scored:
        return start(task, contestant)
    return min(scored, key=lambda trial: trial["score"])["settings"]


def record(task: str, contestant: str, settings: Settings, steps: int, score: float) -> None:
    rounded = float(f"{score:.5g}") if math.isfinite(score) else None
    trial = {"settings": settings, "steps": steps, "score": rounded}
    replace_trials(task, contestant, [*trials(task, contestant), trial])


def replace_trials(task: str, contestant: str, new_trials: list[Trial]) -> None:
    table = _load()
    table[task][contestant]["trials"] = new_trials
    # One line to a trial, so that the file reads as a table.
    flat_objects = r'\{\s*"settings": \{[^{}]*\}[^{}]*\}|\{[^{}]*\}'
    text = re.sub(flat_objects, lambda m: json.dumps(json.loads(m[0])), json.dumps(table, indent=1))
    PATH.write_text(text + "\n")


def describe(settings: Settings) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items()) or "defaults"


def _load() -> dict[str, dict[str, dict[str, Any]]]:
    return json.loads(PATH.read_text())
