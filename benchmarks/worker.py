"""A `Runner` in a process of its own, commanded through one line of JSON each way."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from benchmarks.runner import Point, Runner
from benchmarks.settings import Settings
from benchmarks.tasks import TASKS


class Worker:
    """Has the methods of `Runner`. Between two calls the process sleeps."""

    def __init__(self, task: str, contestant: str, data: Path, kfac_python: Path | None) -> None:
        python = kfac_python if contestant == "kfac" else Path(sys.executable)
        if python is None:
            raise ValueError("kfac needs --kfac-python; see benchmarks/requirements-kfac.txt.")
        self._name = f"{contestant} on {task}"
        self._process = subprocess.Popen(
            [python.absolute(), "-m", "benchmarks.worker", task, contestant, data.absolute()],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, seed: int, settings: Settings, seconds: float | None = None) -> dict[str, Any]:
        return self._call("start", seed, settings, seconds)

    def advance(self, progress: float) -> Point:
        return self._call("advance", progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def _call(self, *command: object) -> Any:
        assert self._process.stdout is not None
        print(json.dumps(command), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise RuntimeError(f"The worker for {self._name} stopped. Its error is above.")
        return json.loads(reply)


def _serve(task: str, contestant: str, data: str) -> None:
    # Whatever an optimizer prints goes to stderr, and so stays out of the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    runner = Runner(TASKS[task](Path(data)), contestant)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(runner, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
