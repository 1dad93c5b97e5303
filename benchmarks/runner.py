"""One contestant on one task, with a clock that runs only while it steps."""

import dataclasses
import time
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.contestants import CONTESTANTS
from benchmarks.contestants.stepper import Stepper
from benchmarks.settings import Settings
from benchmarks.tasks import Task

# Steps run for about this long between two looks at the clock, which makes dispatch negligible.
_BURST_SECONDS = 0.05

# The scores, with "seconds" and "steps".
Point = dict[str, float]


class Runner:
    """Runs in the calling process. `Worker` gives it a process of its own."""

    def __init__(self, task: Task, contestant: str) -> None:
        self.task = task
        self.contestant = CONTESTANTS[contestant]
        self._compiled: dict[str, tuple[Stepper, float]] = {}

    def start(self, seed: int, settings: Settings, seconds: float | None = None) -> dict[str, Any]:
        """Begin a run of `seconds`, by default the task's budget, compiling it if need be."""
        options = dict(settings)
        self.rate = float(options.pop("learning_rate", 1.0))
        self.task = dataclasses.replace(self.task, axis_name=options.pop("axis_name", None))
        self.budget = (seconds or self.task.seconds) * self.contestant.time_factor
        self.source = self.task.source(seed)
        if self.task.axis_name:
            # Or pmap would copy all the data to each device at every step.
            mesh = Mesh(jax.devices(), (self.task.axis_name,))
            self.source = jax.device_put(self.source, NamedSharding(mesh, PartitionSpec()))
        self.stepper, compile_seconds = self._compile(options)
        self.carry = jax.block_until_ready(self.stepper.init(self.task.init(seed), self.source))
        self.seconds, self.steps = 0.0, 0
        return {
            "budget": self.budget,
            "slice_seconds": self.task.slice_seconds,
            "compile_seconds": compile_seconds,
            "jax": jax.__version__,
        }

    def advance(self, progress: float) -> Point:
        """Step until this fraction of the budget is spent, then score off the clock."""
        burst = 1
        while self.seconds < progress * self.budget:
            began = time.perf_counter()
            midpoint = (self.seconds + _BURST_SECONDS / 2) / self.budget
            rate = self.rate * self.contestant.schedule(midpoint)
            self.carry = self.stepper.advance(self.carry, self.source, rate, burst)
            jax.block_until_ready(self.carry.params)
            self.seconds += time.perf_counter() - began
            self.steps += burst
            burst = max(1, round(_BURST_SECONDS * self.steps / self.seconds))
        # Work that the last step still owes its state belongs on the clock.
        began = time.perf_counter()
        jax.block_until_ready(self.carry)
        self.seconds += time.perf_counter() - began
        scores = self.task.scores(jax.device_put(self.carry.params, jax.devices()[0]))
        return {"seconds": self.seconds, "steps": self.steps, **scores}

    def _compile(self, options: Settings) -> tuple[Stepper, float]:
        """Return the stepper, and the time of its first steps less that of a repetition."""
        key = repr((self.task.axis_name, *sorted(options.items())))
        if key not in self._compiled:
            stepper = self.contestant.builder()(self.task, **options)
            cold, warm = self._time_first_steps(stepper), self._time_first_steps(stepper)
            self._compiled[key] = stepper, cold - warm
        return self._compiled[key]

    def _time_first_steps(self, stepper: Stepper) -> float:
        carry = jax.block_until_ready(stepper.init(self.task.init(0), self.source))
        began = time.perf_counter()
        jax.block_until_ready(stepper.advance(carry, self.source, self.rate, stepper.compile_steps))
        return time.perf_counter() - began
