"""The ways to run one function of (params, batch) on devices, and a small model for them."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optimizers

# Tensor parallelism: the hidden units are sharded, so the second layer contracts a sharded axis.
MODEL_PARALLEL = {"first": P(None, "model"), "bias": P("model"), "second": P("model", None)}
NAN_STEP = 2


def make_params(seed=0, inputs=6, hidden=8, classes=4):
    rng = np.random.default_rng(seed)
    return {
        "first": rng.normal(size=(inputs, hidden)) / inputs**0.5,
        "bias": rng.normal(size=hidden) / 4,
        "second": rng.normal(size=(hidden, classes)) / hidden**0.5,
    }


def make_batch(examples, seed=0, inputs=6, classes=4):
    """The mask gives all parts unequal weights, and the first micro-batch of a device none."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(examples, inputs))
    mask = rng.uniform(0.2, 2, size=examples) * (np.arange(examples) >= 2)
    return {"x": x, "y": np.eye(classes)[x[:, :classes].argmax(axis=1)], "mask": mask}


def forward(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["first"] + params["bias"])
    # Naming an axis fails unless the library leaves the user's functions in Explicit mode.
    is_explicit = "data" in jax.sharding.get_abstract_mesh().explicit_axes
    return jnp.dot(hidden, params["second"], out_sharding=P("data") if is_explicit else None)


def mean_loss(logits, batch):
    return optax.softmax_cross_entropy(logits, batch["y"]).mean()


def summed_loss(logits, batch):
    return optax.softmax_cross_entropy(logits, batch["y"]).sum()


def masked_loss(logits, batch):
    losses = optax.softmax_cross_entropy(logits, batch["y"])
    return jnp.sum(batch["mask"] * losses), jnp.sum(batch["mask"])


def training_batches():
    """Return five batches of 20, stacked on axis 1. One has a NaN in its last example."""
    batches = jax.tree.map(lambda *x: np.stack(x, 1), *(make_batch(20, seed) for seed in range(5)))
    batches["x"][-1, NAN_STEP, 0] = np.nan
    return batches


def train(params, batches, make_optimizer=optimizers.hessian_free, **options):
    """Return each step's updates and info, and the last state."""
    optimizer = make_optimizer(forward, masked_loss, **options)

    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(None, state, params, batch=batch)
        return (optax.apply_updates(params, updates), state), (updates, state.info)

    by_step = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batches)
    (_, state), (updates, infos) = jax.lax.scan(step, (params, optimizer.init(params)), by_step)
    return updates, infos, state


def assert_close(actual, expected, tolerance):
    """Compare each leaf relative to its largest entry."""
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        scale = np.abs(wanted).max()
        assert scale > 0
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale, equal_nan=False)


def agreed(array):
    """Return an array's value, having checked that all its replicas hold the same bits."""
    copies = {}
    for shard in array.addressable_shards:
        copies.setdefault(str(shard.index), set()).add(np.asarray(shard.data).tobytes())
    assert all(len(bits) == 1 for bits in copies.values()), "replicas differ"
    return np.asarray(array)


class OneDevice:
    axis_name = None

    def run(self, fn, params, batch):
        return jax.tree.map(np.asarray, jax.jit(fn)(params, batch))


@dataclasses.dataclass
class Mapped:
    """pmap or vmap, over a new leading axis."""

    transform: Any
    devices: int
    axis_name = "data"

    def run(self, fn, params, batch):
        stacked = jax.tree.map(lambda x: x.reshape(self.devices, -1, *x.shape[1:]), batch)
        results = self.transform(fn, axis_name="data", in_axes=(None, 0))(params, stacked)

        def first_of_equals(stack):
            assert len({copy.tobytes() for copy in np.asarray(stack)}) == 1, "replicas differ"
            return np.asarray(stack)[0]

        return jax.tree.map(first_of_equals, results)


@dataclasses.dataclass
class OnMesh:
    """jit on a mesh with the axes "data" and "model", around shard_map if `axis_name` is set."""

    shape: tuple[int, int]
    types: tuple[AxisType, AxisType] = (AxisType.Explicit,) * 2
    specs: Any = None
    axis_name: Any = None
    check_vma: bool = True
    set_mesh: bool = True

    @property
    def mesh(self):
        devices = jax.devices()[: self.shape[0] * self.shape[1]]
        return jax.make_mesh(self.shape, ("data", "model"), self.types, devices=devices)

    def context(self):
        return jax.set_mesh(self.mesh) if self.set_mesh else contextlib.nullcontext()

    def place(self, params, batch):
        specs = self.specs or jax.tree.map(lambda _: P(), params)
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)
        by_example = NamedSharding(self.mesh, P(self.axis_name or "data"))
        return jax.device_put(params, shardings), jax.device_put(batch, by_example)

    def jit(self, fn):
        if self.axis_name is not None:
            in_specs = P(), P(self.axis_name)
            fn = jax.shard_map(fn, in_specs=in_specs, out_specs=P(), check_vma=self.check_vma)
        return jax.jit(fn)

    def run(self, fn, params, batch):
        with self.context():
            return jax.tree.map(agreed, self.jit(fn)(*self.place(params, batch)))

    def compile(self, fn, params, batch):
        with self.context():
            return self.jit(fn).lower(*self.place(params, batch)).compile()


AUTO = (AxisType.Auto,) * 2


def modes(devices):
    """Return the modes by name. Those with sharded parameters split the batch in two."""
    return {
        "one_device": OneDevice(),
        "vmap": Mapped(lambda fn, **options: jax.jit(jax.vmap(fn, **options)), devices),
        "pmap": Mapped(jax.pmap, devices),
        "shard_map": OnMesh((devices // 2, 2), axis_name=("data", "model")),
        "shard_map_unchecked": OnMesh((devices, 1), axis_name="data", check_vma=False),
        "auto_batch": OnMesh((devices, 1), AUTO),
        "explicit_batch": OnMesh((devices, 1), set_mesh=False),
        "auto_params": OnMesh((2, 2), AUTO, MODEL_PARALLEL),
        "explicit_params": OnMesh((2, 2), specs=MODEL_PARALLEL),
        "mixed_params": OnMesh((2, 2), (AxisType.Explicit, AxisType.Auto), MODEL_PARALLEL),
    }
