"""The table of contestants. A module is imported only by the process that runs it."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from benchmarks.contestants.stepper import Stepper


def constant(progress: float) -> float:
    return 1.0


def decay(progress: float) -> float:
    """Hold the rate for the first half of the time, then let it fall linearly to zero."""
    return max(0.0, min(1.0, 2 * (1 - progress)))


def warm_up_and_decay(progress: float) -> float:
    return min(progress / 0.02, decay(progress))


class Contestant(NamedTuple):
    """Where an optimizer's adapter lives, and how it is run.

    Attributes:
        module: A module of this package.
        function: Its function from a task and settings to a `Stepper`.
        schedule: Maps the fraction of the time that is spent to a factor on the rate.
        time_factor: Multiplies the task's time budget.
    """

    module: str
    function: str
    schedule: Callable[[float], float] = constant
    time_factor: float = 1.0

    def builder(self) -> Callable[..., Stepper]:
        return getattr(import_module(f"{__name__}.{self.module}"), self.function)


CONTESTANTS = {
    "kronecker_descent": Contestant("ours", "kronecker_descent", decay),
    "hessian_free": Contestant("ours", "hessian_free"),
    "hessian_free_decay": Contestant("ours", "hessian_free_decay", decay),
    "hessian_free_balanced": Contestant("ours", "hessian_free_balanced"),
    "martens": Contestant("ours", "martens", time_factor=4),
    "adam": Contestant("optax_peers", "adam", warm_up_and_decay),
    "muon": Contestant("optax_peers", "muon", warm_up_and_decay),
    "soap": Contestant("soap_peer", "soap", warm_up_and_decay),
    "adamw": Contestant("optax_peers", "adamw", warm_up_and_decay),
    "lbfgs": Contestant("optax_peers", "lbfgs"),
    "adam_lbfgs": Contestant("optax_peers", "adam_then_lbfgs"),
    "jinns_ngd": Contestant("jinns_peer", "natural_gradient"),
    "kfac": Contestant("kfac_peer", "kfac"),
    "somax_sgn": Contestant("somax_peers", "sgn", warm_up_and_decay),
    "somax_egn": Contestant("somax_peers", "egn"),
    "optimistix_lm": Contestant("optimistix_peer", "levenberg_marquardt"),
    "scipy": Contestant("scipy_peer", "least_squares"),
}
