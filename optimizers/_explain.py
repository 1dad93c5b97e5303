"""The plan of a step, in words."""

from typing import Any

import jax
import optax

from curvature.extend import PyTree, trees, validation
from curvature.preconditioners import Kronecker
from optimizers._inner import PASSES
from optimizers._plan import Plan
from optimizers._update import call_within


def explain(
    optimizer: optax.GradientTransformationExtraArgs,
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    same_batch: bool | None = None,
) -> str:
    """Say how `hessian_free` would step: its method, its solver, their bytes, and why.

    It traces the model, and compiles and allocates nothing. The arguments are those of `update`,
    and their arrays may be mere shapes.

    >>> import jax.numpy as jnp
    >>> import optimizers
    >>> optimizer = optimizers.hessian_free(lambda w, x: x @ w - 1, lambda r, x: jnp.mean(r**2))
    >>> text = optimizers.explain(optimizer, jnp.zeros(50), batch=jnp.ones((200, 50)))
    >>> print(text.splitlines()[2])
    Solver:  ParameterSpace, at about 5.7e+05 operations and 0.1 MiB a step
    """
    leaves, structure = jax.tree.flatten((params, batch, context))
    is_traced = [validation.is_array(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves]
    lines = []

    def trace(arrays: dict[int, Any]) -> None:
        given = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
        params = validation.checked_params(given[0])
        own, objective = call_within(optimizer, params, batch=given[1], context=given[2])
        state = own.init(params)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        plan = own.plan(objective, params, same_batch)
        lines.extend(_described(plan, recalls=plan.recalls and state.last_step.past is not None))
        each = trees.size(state) / trees.size(params)
        lines.append(f"State:   {size / 2**20:,.1f} MiB, or {each:.1f} numbers for each parameter")

    jax.eval_shape(trace, {i: leaf for i, leaf in enumerate(leaves) if is_traced[i]})
    return "\n".join(lines)


def _described(plan: Plan, recalls: bool) -> list[str]:
    shapes, choice = plan.shapes, plan.choice
    kind = "residuals" if shapes.has_residuals else "outputs that the loss compares with data"
    method = "solves the damped model" if plan.solves else "Kronecker descent, with a line search"
    if plan.solves and plan.descends:
        method += " on a fixed batch, and takes Kronecker descent once the batch changes"
    if plan.slices > 1:
        method += f", in up to {PASSES * plan.slices} steps on {plan.slices} slices of the batch"
    if recalls:
        method += ", with the curvature of earlier batches"
    if plan.takes_shares:
        method += ", on a random part of the batch where that is far larger than the sketch"
    solver = "plain conjugate gradient" if choice.solver is None else type(choice.solver).__name__
    if not plan.solves:
        solver = "none"
    elif choice.bytes and not isinstance(choice.solver, Kronecker):
        solver += f", at about {choice.operations:.1e} operations"
        solver += f" and {choice.bytes / 2**20:,.1f} MiB a step"
    return [
        f"Problem: {shapes.parameters:,} parameters in float{8 * shapes.itemsize}, "
        f"{shapes.examples:,} examples and {shapes.outputs:,} {kind}. "
        f"A gradient takes {shapes.gradient:.1e} operations",
        f"Method:  {method}",
        f"Solver:  {solver}",
        f"Why:     {choice.reason}",
    ]
