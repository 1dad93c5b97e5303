"""Count CG's products with each of the three kinds of Kronecker factors as its preconditioner."""

import jax
import optax

import curvature
import optimizers
from benchmarks import arguments
from benchmarks.tasks import TASKS
from curvature.preconditioners import Kronecker
from optimizers._descent.factors import whiten
from optimizers._descent.layout import layout_of

STEPS, BATCH_SIZE, SAMPLES = 150, 250, 32


def main() -> None:
    task = TASKS["autoencoder"](arguments.parser(__doc__).parse_args().data)
    source, descent, key = task.source(0), optimizers.kronecker_descent(), jax.random.key(0)

    def train(carry, step):
        gradient = jax.grad(task.loss)(carry[0], task.sample(source, step, BATCH_SIZE))
        updates, state = descent.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = task.init(0), descent.init(task.init(0))
    (params, state), _ = jax.lax.scan(train, start, jax.numpy.arange(STEPS))

    def by_descent(vector, left, right):
        layout = layout_of(vector.shape)
        if not layout.is_factored:
            return vector
        # The factors are a root of the covariance's inverse, up to a scale.
        once = whiten(layout, (left, right), layout.matrices(vector))
        return whiten(layout, (left, right), once).reshape(vector.shape)

    @jax.jit
    def products(params, batch, damping):
        matrix = curvature.gauss_newton(task.forward_fn, task.loss_fn, params, batch=batch)
        matrix, online = matrix.damped(damping), Kronecker()
        learned, _ = jax.lax.scan(
            lambda learned, key: (online.update(learned, matrix, key), None),
            online.init(params),
            jax.random.split(key, SAMPLES),
        )
        form = curvature.kronecker(matrix, key=key, num_samples=SAMPLES // 2)
        inverses = {
            "none": None,
            "descent": lambda r: jax.tree.map(
                by_descent, r, state.descent.left, state.descent.right
            ),
            "Kronecker": online.inverse(learned, matrix),
            "form": form.solve,
        }
        gradient, rule = (
            jax.grad(task.loss)(params, batch),
            curvature.Residual(rtol=0.01, max_iterations=400),
        )
        return {
            name: curvature.conjugate_gradient(
                matrix, gradient, preconditioner=inverse, stopping_rule=rule
            ).iterations
            for name, inverse in inverses.items()
        }

    for damping in (1.0, 0.1):
        counts = products(params, task.sample(source, STEPS, 1000), damping)
        print(f"damping {damping}:", jax.tree.map(int, counts), flush=True)


if __name__ == "__main__":
    main()
