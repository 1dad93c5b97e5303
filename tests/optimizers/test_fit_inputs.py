"""What fits take and report: data as users give them, masks, callbacks, and repeated calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.optimize
from jax.sharding import PartitionSpec

import optimizers
from curvature import Status
from tests.oracles import assert_close, normal
from tests.test_precision import products

pytestmark = pytest.mark.usefixtures("float64")
X = np.arange(12.0)
Y = 2 * X + 1 + normal(0, 12)


def line(p, data):
    return jnp.polyval(p, data["x"]) - data["y"]


def fit_line(start=(0.0, 0.0), data=None, **options):
    return optimizers.least_squares(
        line, np.array(start), batch=data or {"x": X, "y": Y}, **options
    )


@pytest.mark.parametrize(
    "data",
    [
        {"x": list(X), "y": Y.astype(">f8")},
        {"x": pandas.Series(X), "y": pandas.Series(Y, index=range(5, 17))},
        pandas.DataFrame({"x": X, "y": Y, "label": list("abcdefghijkl")}),
        np.rec.fromarrays([X.astype(">f8"), Y], names="x,y"),
    ],
    ids=["list_and_big_endian", "columns", "table", "records"],
)
def test_data_and_a_start_as_typed_give_the_fit_of_arrays(data):
    found = optimizers.least_squares(line, np.array([1, 0]), batch=data)
    assert_close(found.params, np.polyfit(X, Y, 1))


def test_a_list_of_whole_numbers_is_a_vector_within_the_bounds_of_scipy():
    bounds = scipy.optimize.Bounds([-np.inf, 3], np.inf)
    found = optimizers.least_squares(line, [1, 4], batch={"x": X, "y": Y}, bounds=bounds)
    assert type(found.params) is list
    assert_close(found.params, [X @ (Y - 3) / (X @ X), 3])


def test_what_a_masked_array_hides_does_not_pass_for_data():
    found = fit_line(data={"x": X, "y": np.ma.masked_where(X == 4, Y)})
    assert found.status == Status.NON_FINITE and "residuals[4] is NaN" in str(found)


@pytest.mark.parametrize("way", ["where", "zero_weight"])
def test_rows_that_are_left_out_are_no_degrees_of_freedom(way):
    keep = X % 3 != 1
    if way == "where":
        found = fit_line(data={"x": np.where(keep, X, np.nan), "y": Y}, where=keep)
    else:
        found = optimizers.least_squares(lambda p: keep * line(p, {"x": X, "y": Y}), np.zeros(2))
    params, covariance = np.polyfit(X[keep], Y[keep], 1, cov=True)
    assert_close(found.params, params)
    assert_close(found.covariance, covariance)


@pytest.mark.parametrize(
    ("where", "message"),
    [(np.ones(12), "no booleans"), (X[:5] > 0, "has shape"), ({"x": X > 0}, "does not match")],
)
def test_a_mask_that_is_ambiguous_is_an_error(where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_line(where=where)


def test_the_covariance_of_a_function_is_that_of_its_linearization():
    grid, (_, covariance) = np.linspace(-3, 20, 5), np.polyfit(X, Y, 1, cov=True)
    design = np.vander(grid, 2)
    found = fit_line().covariance_of(lambda p: jnp.polyval(p, grid))
    assert_close(found, design @ covariance @ design.T)
    with pytest.raises(ValueError, match="limited to 16,384"):
        fit_line().covariance_of(lambda p: p[0] * np.ones(20_000))


@pytest.mark.parametrize("front", ["least_squares", "minimize"])
@pytest.mark.rotating
def test_the_callback_sees_the_history_and_can_end_the_fit(front, capsys):
    seen = []

    def residuals(p):
        return jnp.stack([10 * (p["y"] - p["x"] ** 2), 1 - p["x"]])

    def cost(p):
        return jnp.sum(residuals(p) ** 2) / 2

    def callback(step, params, cost):
        seen.append((step, params, cost))
        return step == 3

    found = getattr(optimizers, front)(
        residuals if front == "least_squares" else cost,
        {"x": -1.2, "y": 1},
        callback=callback,
        progress=True,
        max_steps=10,
    )
    steps, params, costs = zip(*seen, strict=True)
    assert (found.status, found.steps, steps) == (Status.STOPPED, 3, (1, 2, 3))
    assert params[-1] == found.params
    np.testing.assert_allclose(costs, [cost(each) for each in params])
    np.testing.assert_array_equal(found.history, [*costs, *7 * [np.nan]])
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_a_second_fit_compiles_nothing_and_still_sees_new_data(caplog):
    def fit(y, power):
        return optimizers.least_squares(lambda p: jax.nn.relu(p) * X**power - y, 1.0).params

    fit(Y, 1)
    with jax.log_compiles():
        found = fit(2 * Y, 1)
    assert "Compiling" not in caplog.text
    assert_close(found, 2 * X @ Y / (X @ X))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["number", "inner_jit"])
def test_a_change_anywhere_in_the_function_is_not_taken_for_a_repeat(place):
    for factor in 1.0, 1 + 1e-9, 3.0:
        y = factor * Y
        inner = jax.jit(lambda p, y=y: p * X - y)
        residuals = inner if place == "inner_jit" else lambda p, factor=factor: p * X / factor - Y
        assert_close(optimizers.least_squares(residuals, 1.0).params, X @ y / (X @ X), 1e-12)


@pytest.mark.slow
def test_a_custom_derivative_does_not_keep_the_data_of_an_earlier_fit():
    def slope_through(x):
        model = jax.custom_jvp(lambda p: p * x)
        model.defjvps(lambda tangent, *_: tangent * x)
        return optimizers.least_squares(lambda p: model(p) - Y, 1.0).params

    for x in X, X[::-1]:
        assert_close(slope_through(x), x @ Y / (x @ x))


def test_the_model_runs_in_full_precision_unless_the_user_chose_another():
    def precisions():
        traced = jax.make_jaxpr(
            lambda: optimizers.least_squares(lambda p: np.vander(X, 2) @ p - Y, np.ones(2))
        )()
        return {str(each.params["precision"]) for each in products(traced)}

    assert all("HIGHEST" in each for each in precisions())
    with jax.default_matmul_precision("tensorfloat32"):
        assert not all("HIGHEST" in each for each in precisions())


@pytest.mark.parametrize(
    "front", ["least_squares", pytest.param("minimize", marks=pytest.mark.slow)]
)
def test_each_device_of_a_shard_map_fits_its_own_data(front):
    def fit(y):
        if front == "minimize":
            return optimizers.minimize(
                lambda p: jnp.sum((p[0] * X + p[1] - y) ** 2), np.ones(2)
            ).params
        return fit_line(data={"x": X, "y": y}, bounds=(-9, 9)).params

    data, rows = Y + normal(1, 4, 12), PartitionSpec("data")
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        found = jax.jit(jax.shard_map(jax.vmap(fit), out_specs=rows))(jax.device_put(data, rows))
    assert_close(np.asarray(found), np.polyfit(X, data.T, 1).T)
