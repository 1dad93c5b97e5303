"""What the tests of model families, frameworks, dtypes and checkpoints share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import curvature
import optimizers
from curvature import preconditioners

PRECONDITIONERS = {
    "default": preconditioners.Automatic(),
    "kronecker": preconditioners.Kronecker(),
    "parameter_space": preconditioners.ParameterSpace(),
    "output_space": preconditioners.OutputSpace(),
    "nystrom": preconditioners.Nystrom(rank=8),
    "diagonal": preconditioners.Diagonal(),
    "squared_gradients": preconditioners.SquaredGradients(),
    "none": None,
}
DAMPING = 0.25


def slow_except(names, *, fast):
    return [pytest.param(name, marks=() if name in fast else pytest.mark.slow) for name in names]


def each_preconditioner(*, fast):
    """Run a test with each preconditioner. Those not named in `fast` are marked slow."""
    cases = [
        pytest.param(value, id=name, marks=() if name in fast else pytest.mark.slow)
        for name, value in PRECONDITIONERS.items()
    ]
    return pytest.mark.parametrize("preconditioner", cases)


def trainer(optimizer, batches, steps):
    """Return a function from parameters to every step's info. `batches` maps a step to a batch."""

    def advance(carry, step):
        params, state = carry
        updates, state = optimizer.update(None, state, params, batch=batches(step))
        return (optax.apply_updates(params, updates), state), state.info

    @jax.jit
    def run(params):
        return jax.lax.scan(advance, (params, optimizer.init(params)), np.arange(steps))[1]

    return lambda params: jax.device_get(run(params))


def tight_optimizer(forward_fn, loss_fn, **options):
    """Return an optimizer whose first update is −(G + DAMPING·I)⁻¹g, to float64 rounding."""
    return optimizers.hessian_free(
        forward_fn,
        loss_fn,
        init_damping=DAMPING,
        stopping_rule=curvature.Residual(rtol=1e-13, max_iterations=500),
        step_rule=None,
        line_search=None,
        **options,
    )


def dense_model(forward_fn, loss_fn, params):
    """Return the gradient and JᵀHJ by `jacfwd` and `hessian`, for a model with one real output."""

    def scalar_loss(outputs):
        loss = loss_fn(outputs)
        return loss[0] / loss[1] if isinstance(loss, tuple) else loss

    @jax.jit
    def derivatives(params):
        point, unravel = ravel_pytree(params)
        jacobian, outputs = jax.jacfwd(lambda x: (forward_fn(unravel(x)),) * 2, has_aux=True)(point)
        hessian = jax.hessian(scalar_loss)(outputs).reshape(outputs.size, outputs.size)
        return (
            jacobian.reshape(outputs.size, -1),
            jnp.ravel(jax.grad(scalar_loss)(outputs)),
            hessian,
        )

    jacobian, slope, hessian = jax.device_get(derivatives(params))
    return jacobian.T @ slope, jacobian.T @ hessian @ jacobian


def dense_step(gradient, matrix):
    return -np.linalg.solve(matrix + DAMPING * np.eye(len(matrix)), gradient)
