"""The named optimizers: one algorithm with two sets of default parts."""

import optax
from jax.typing import ArrayLike

from curvature import RelativeProgress, StoppingRule
from curvature.extend import AxisName, PyTree, Reduction, check_reduction, validation, without_aux
from curvature.preconditioners import Automatic, Preconditioner, SquaredGradients
from optimizers import _hyperparameters as hyperparameters
from optimizers._curvatures import Curvature, Function, GaussNewton
from optimizers._damping.first import OVER_CURVATURE, FirstDamping
from optimizers._damping.levenberg_marquardt import LevenbergMarquardt
from optimizers._damping.noise_aware import NoiseAware
from optimizers._damping.protocol import AnyDampingRule
from optimizers._objective import Objective
from optimizers._plan import Parts
from optimizers._problems.balance import BalanceTerms
from optimizers._search.armijo import Armijo
from optimizers._search.protocol import LineSearch
from optimizers._steps.backtracking import Backtracking
from optimizers._steps.protocol import StepRule
from optimizers._steps.subspace import Subspace
from optimizers._update import HessianFree

DEFAULT_PARTS = Parts(
    curvature=GaussNewton(),
    preconditioner=Automatic(),
    stopping_rule=None,
    step_rule=Subspace(),
    line_search=Armijo(corrections=40),
    damping_rule=NoiseAware(),
)


def hessian_free(
    forward_fn: Function,
    loss_fn: Function,
    *,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    init_damping: ArrayLike | None = None,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: PyTree = None,
    curvature: Curvature = DEFAULT_PARTS.curvature,
    preconditioner: Preconditioner | None = DEFAULT_PARTS.preconditioner,
    stopping_rule: StoppingRule | None = None,
    step_rule: StepRule | None = DEFAULT_PARTS.step_rule,
    line_search: LineSearch | None = DEFAULT_PARTS.line_search,
    damping_rule: AnyDampingRule = DEFAULT_PARTS.damping_rule,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
    has_aux: bool = False,
    balance: BalanceTerms | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Return a Hessian-free optimizer whose defaults need no tuning.

    A step approximately minimizes gᵀs + ½sᵀ(G + λI)s, where g is the gradient and G the curvature
    on the batch. On a stream of mini-batches of a large model, where products do not repay their
    time, it is the step of `kronecker_descent`, and costs a gradient and a forward pass. A large
    batch gets up to 16 such steps on its slices, as its noise allows. With the default line search,
    the update never raises the objective on its own batch beyond rounding. NaN or ∞ in the loss,
    the gradient or a product gives a zero update, and never enters the state but for `info`. In
    float64 with up to 2,048 parameters, an exact solve on a stream adds the curvature of earlier
    batches, which takes the square of that many numbers in the state. A batch far beyond
    `Automatic`'s sketch is stepped on by random shares, while those pay. `explain` says which of
    these a problem gets.

    >>> import jax.numpy as jnp
    >>> import optimizers
    >>> optimizer = optimizers.hessian_free(
    ...     lambda params, batch: batch["x"] * params,
    ...     lambda outputs, batch: jnp.mean((outputs - batch["y"]) ** 2),
    ...     init_damping=1.0,
    ... )
    >>> params, batch = jnp.array(0.0), {"x": jnp.array([1.0, 2.0]), "y": jnp.array([3.0, 6.0])}
    >>> updates, state = optimizer.update(None, optimizer.init(params), params, batch=batch)
    >>> print(f"{state.info.loss:.1f} {updates:.2f}")  # −g / (G + λ) = 15 / (5 + 1)
    22.5 2.50

    Call it as `update(grads, state, params, batch=batch)`. `grads` is the gradient of the loss on
    the whole batch, reduced across devices and without weight decay; for complex parameters, the
    conjugate of what `jax.grad` returns. It saves the optimizer its backward pass, and rules out
    slices and shares; with `None` the optimizer makes that pass. `update` also takes these
    keywords:

    - `context`, which goes to `forward_fn`.
    - `same_batch`: True if the objective is the last step's, False if it is a new sample. None
      infers it.
    - `curvature_batch`, which replaces `batch` in the products alone.
    - `value_fn(params)`, an objective that replaces the loss, and gets any other keywords that it
      names. Its values are averaged over `axis_name`, so a summed one needs a `psum` inside it.

    Args:
        forward_fn: `(params, batch) -> outputs`, any pytree.
        loss_fn: `(outputs, batch) -> scalar` or `(total, weight)`, convex in the outputs.
        learning_rate: A number or a schedule, which scales the step.
        init_damping: The first λ. None takes it from the curvature's own scale. The damping
            rules multiply λ, so zero stays zero.
        weight_decay: Adds ½·weight_decay·‖θ‖² to the objective, unlike AdamW's.
        weight_decay_mask: A boolean for each leaf that decays, or a function that returns them.
        curvature: The matrix G.
        preconditioner: See `curvature.preconditioners`. None runs plain CG.
        stopping_rule: When CG stops. None spends the budget that the preconditioner asks for.
        step_rule: How the step is chosen. None takes the last iterate of CG, started at zero.
        line_search: A `LineSearch`. None takes every finite step, even uphill.
        damping_rule: A `DampingRule`, or a function `(damping, reduction_ratio) -> damping`. None
            keeps λ fixed.
        reduction: Whether a scalar loss is a "mean" or a "sum" over examples.
        microbatch_size: The most examples that the model sees at once.
        axis_name: The `pmap` or `shard_map` axis over which the batch is split.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. The optimizer ignores `aux`.
        balance: A `BalanceTerms`, if the outputs are residuals with a leaf for each term of the
            loss. `grads` must then be None.
    """
    hyperparameters.check(learning_rate, weight_decay, weight_decay_mask)
    if init_damping is not None:
        validation.check_nonnegative("init_damping", init_damping)
    check_reduction(reduction)
    _check_part("curvature", curvature, "operator", GaussNewton)
    _check_part("preconditioner", preconditioner, "inverse", Automatic)
    _check_part("stopping_rule", stopping_rule, "update", RelativeProgress)
    _check_part("step_rule", step_rule, "propose", Subspace)
    _check_part("line_search", line_search, "search", Armijo)
    if isinstance(damping_rule, type) or not callable(damping_rule):
        _check_part("damping_rule", damping_rule, "update", NoiseAware)
    if not isinstance(balance, BalanceTerms | None):
        raise TypeError(f"balance is {balance!r}. Pass an instance, BalanceTerms(), or None.")
    objective = Objective(
        forward_fn=forward_fn,
        loss_fn=without_aux(loss_fn) if has_aux else loss_fn,
        curvature=curvature,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        split_options=dict(
            reduction=reduction, microbatch_size=microbatch_size, axis_name=axis_name
        ),
    )
    parts = Parts(
        curvature=curvature,
        preconditioner=preconditioner,
        stopping_rule=stopping_rule,
        step_rule=step_rule,
        line_search=line_search,
        damping_rule=damping_rule,
    )
    # Other rules may be slow to lower λ, and so start lower.
    is_low, is_given = damping_rule != NoiseAware(), init_damping is not None
    first_damping = FirstDamping(
        is_given=is_given,
        fraction=OVER_CURVATURE / 10 if is_low else OVER_CURVATURE,
        is_tentative=is_low and not (is_given or damping_rule is None or line_search is None),
    )
    optimizer = HessianFree(
        objective=objective,
        parts=parts,
        learning_rate=learning_rate,
        init_damping=init_damping,
        first_damping=first_damping,
        balance=balance,
    )
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


def martens_hessian_free(
    forward_fn: Function,
    loss_fn: Function,
    *,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    init_damping: ArrayLike | None = None,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: PyTree = None,
    curvature: Curvature = GaussNewton(),
    preconditioner: Preconditioner | None = SquaredGradients(),
    stopping_rule: StoppingRule | None = RelativeProgress(),
    step_rule: StepRule | None = Backtracking(),
    line_search: LineSearch | None = Armijo(shrink=0.8, max_tries=60, corrections=0),
    damping_rule: AnyDampingRule = LevenbergMarquardt(),
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
    has_aux: bool = False,
    balance: BalanceTerms | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Return the optimizer of Martens (2010), "Deep learning via Hessian-free optimization".

    It solves (G + λI)s = −g with up to 250 CG iterations from a warm start, so a step can cost
    hundreds of gradients, and it wants large batches. It is a reference: `hessian_free`, whose
    arguments it shares, is much faster.
    """
    # The only locals are the arguments.
    return hessian_free(**locals())


def _check_part(name: str, part: object, method: str, example: type) -> None:
    if part is None and name != "curvature":
        return
    if isinstance(part, type) or not hasattr(part, method):
        raise TypeError(
            f"{name} is {part!r}. Pass an instance, such as {example.__name__}(), with the method "
            f"{method}."
        )
