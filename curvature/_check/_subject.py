"""The model and the loss under test, as functions of NumPy arrays.

The model is compiled once with its derivatives, and so is the loss. Parameters, directions and
examples are all arguments, so that an experiment costs a call and never a compilation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from curvature._check._arrays import Arrays, Layout, join, leaf_names, rms, take_apart
from curvature._check._program import Program, custom_rules, draws_random_numbers, to_host
from curvature._check._report import first_line
from curvature._core.expansion import gradient_of_total
from curvature._core.linearize import linearize, linearize_gradient
from curvature._core.problem import Problem, Reduction, anchored
from curvature._core.split import Part, has_examples
from curvature._core.trees import PyTree
from curvature._core.validation import is_array, is_inexact


class ModelPass(NamedTuple):
    """The model f at a point, for a direction v and a cotangent u. Vectors are flat."""

    outputs: np.ndarray
    extras: Arrays
    """The integer and boolean arrays that it returned."""
    gradient: np.ndarray
    """Jᵀu"""
    tangent: np.ndarray | None
    """Jv"""
    curvature: np.ndarray | None
    """∇²(u·f) v"""


class LossPass(NamedTuple):
    """The loss at some outputs, with the derivatives of its total for a direction t."""

    total: float
    weight: float
    gradient: np.ndarray
    curvature: np.ndarray | None
    """Ht"""


class Stage(NamedTuple):
    """The model or the loss, compiled."""

    name: str
    program: Program
    obstacle: str | None
    """Why the program lacks a derivative."""
    rules: list[str]
    rules_in_jax: list[str]
    is_random: bool


class Subject:
    """`data` are the leaves of the batch that hold examples."""

    def __init__(
        self,
        forward_fn: Callable[..., PyTree],
        loss_fn: Callable[..., Any],
        params: PyTree,
        batch: PyTree,
        context: Any,
        reduction: Reduction,
    ) -> None:
        self.reduction = reduction
        self.returns_pair = False
        call_loss = anchored(loss_fn, context)

        def observed_loss(outputs: PyTree, anchor: PyTree, part: Part) -> Any:
            result = call_loss(outputs, anchor, part)
            self.returns_pair = isinstance(result, tuple | list)
            return result

        self._problem = problem = Problem(
            forward_fn, observed_loss, params, batch=batch, context=context, reduction=reduction
        )
        leaves, self._assemble_params = take_apart(problem.params, is_array)
        self.parameters = Layout(leaf_names("params", problem.like, is_array), leaves)
        self.params = join([to_host(leaf) for leaf in leaves])
        self.rng = np.random.default_rng(0)

        data, self._assemble_batch = take_apart(problem.split.batch, has_examples)
        self.data = [to_host(leaf) for leaf in data]
        self.data_names = leaf_names("batch", problem.split.batch, has_examples)
        self.shared = jax.tree.leaves(context) + [
            leaf for leaf in jax.tree.leaves(batch) if not has_examples(leaf)
        ]

        self._param_types, self._data_types = _types(leaves), _types(data)
        self._output_names: list[str] = []
        self._forward = jax.jit(self._trace_forward)
        self._traced_model, results = jax.make_jaxpr(self._forward, return_shape=True)(
            self._param_types, self._data_types
        )
        self._output_types, self._extra_types = _types(results)
        self.outputs = Layout(self._output_names, self._output_types)

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """The size of each parameter. Moves are relative to it, which keeps signs and units."""
        sizes = np.abs(np.nan_to_num(self.params, posinf=0, neginf=0))
        return join([np.where(s > 0, s, rms(s) or 1.0) for s in self.parameters.split(sizes)])

    def moved(self, distance: float) -> np.ndarray:
        """Return the parameters, each moved at random by about this fraction of its size."""
        return self.params + distance * self.scales * self.rng.normal(size=self.params.size)

    @functools.cached_property
    def as_given(self) -> tuple[np.ndarray, LossPass, np.ndarray]:
        """Return the outputs, the loss and its gradient in the user's own precision."""

        def evaluate(params: list[Any], data: list[Any]) -> PyTree:
            model = linearize(lambda p: self._forward(p, data), params)
            slope, pair = gradient_of_total(lambda y: self._loss(y, model.aux, data), model.value)
            return model.value, pair, slope, model.pull_alone(slope)

        program = Program(evaluate, self._param_types, self._data_types, widen=False)
        outputs, pair, slope, gradient = program(self.parameters.split(self.params), self.data)
        loss = LossPass(float(pair[0]), float(pair[1]), join(slope), None)
        return join(outputs), loss, join(gradient)

    @functools.cached_property
    def model_stage(self) -> Stage:
        def probe(depth: int, params: Any, data: Any, direction: Any, cotangent: Any) -> PyTree:
            def forward(point: list[Any]) -> tuple[list[Any], None]:
                return self._forward(point, data)[0], None

            def gradient(point: list[Any]) -> tuple[list[Any], None]:
                return linearize(forward, point).pull_alone(cotangent), None

            tangent = linearize(forward, params).push(direction) if depth >= 1 else None
            slope, pull, _ = linearize_gradient(gradient, params) if depth == 2 else (None,) * 3
            derivatives = (slope, pull(direction)) if pull else gradient(params)
            # The outputs come from a call of their own, as a forward rule may return others.
            return self._forward(params, data), tangent, derivatives

        types = self._param_types, self._data_types, self._param_types, self._output_types
        return _stage("the model", self._traced_model, probe, 2, types)

    @functools.cached_property
    def loss_stage(self) -> Stage:
        def probe(depth: int, outputs: Any, extras: Any, data: Any, direction: Any) -> PyTree:
            def gradient(point: list[Any]) -> tuple[list[Any], Any]:
                return gradient_of_total(lambda y: self._loss(y, extras, data), point)[0], None

            pair = self._loss(outputs, extras, data)
            if not depth:
                return pair, *gradient(outputs)
            # Not the pullback: a rule may hold only for the directions that the model can give,
            # such as symmetric matrices, and H is then not symmetric on the others.
            linear = linearize(gradient, outputs)
            return pair, linear.value, linear.push(direction)

        types = self._output_types, self._extra_types, self._data_types
        traced = jax.make_jaxpr(self._loss)(*types)
        return _stage("the loss", traced, probe, 1, (*types, self._output_types))

    def model(
        self,
        params: np.ndarray,
        data: Arrays | None = None,
        *,
        direction: np.ndarray | None = None,
        cotangent: np.ndarray | None = None,
    ) -> ModelPass:
        (outputs, extras), tangent, (gradient, curvature) = self.model_stage.program(
            self.parameters.split(params),
            self.data if data is None else data,
            _leaves(self.parameters, direction),
            _leaves(self.outputs, cotangent),
        )
        return ModelPass(join(outputs), extras, join(gradient), _flat(tangent), _flat(curvature))

    def loss(
        self,
        outputs: np.ndarray,
        extras: Arrays,
        data: Arrays | None = None,
        *,
        direction: np.ndarray | None = None,
    ) -> LossPass:
        (total, weight), gradient, curvature = self.loss_stage.program(
            self.outputs.split(outputs),
            extras,
            self.data if data is None else data,
            _leaves(self.outputs, direction),
        )
        return LossPass(float(total), float(weight), join(gradient), _flat(curvature))

    def objective(self, params: np.ndarray, data: Arrays | None = None) -> LossPass:
        model = self.model(params, data)
        return self.loss(model.outputs, model.extras, data)

    def result_lengths(self, copies: int) -> list[int | None]:
        """Return the lengths of the outputs and extras for a batch that is repeated."""
        results = self._forward.eval_shape(self._param_types, _repeated(self._data_types, copies))
        return [leaf.shape[0] if leaf.ndim else None for leaf in jax.tree.leaves(results)]

    def repeated_objective(self, copies: int) -> Callable[[np.ndarray], Arrays]:
        """Return params ↦ (total, weight) on the batch repeated."""

        def evaluate(params: list[Any], data: list[Any]) -> PyTree:
            outputs, extras = self._forward(params, data)
            return list(self._loss(outputs, extras, data))

        program = Program(evaluate, self._param_types, _repeated(self._data_types, copies))
        data = [np.concatenate([leaf] * copies) for leaf in self.data]
        return lambda params: program(self.parameters.split(params), data)

    def repeated_loss(self, copies: Sequence[int]) -> Callable[[np.ndarray], Arrays]:
        """Like `repeated_objective`, but run the model once and repeat the loss's arguments."""
        types, structure = jax.tree.flatten(
            (self._output_types, self._extra_types, self._data_types)
        )
        repeated = [
            _repeated([t], n)[0] if n > 1 else t for t, n in zip(types, copies, strict=True)
        ]
        program = Program(
            lambda *args: list(self._loss(*args)), *jax.tree.unflatten(structure, repeated)
        )

        def evaluate(params: np.ndarray) -> Arrays:
            model = self.model(params)
            arrays = self.outputs.split(model.outputs) + model.extras + self.data
            pairs = zip(arrays, copies, strict=True)
            return program([np.concatenate([a] * n) if n > 1 else a for a, n in pairs])

        return evaluate

    def _trace_forward(self, params: list[Any], data: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs, rebuild = self._problem.forward(
            self._assemble_params(params), self._assemble_batch(data)
        )
        extras, assemble = take_apart(rebuild, is_array)
        if not self._output_names:
            self._output_names = leaf_names("outputs", rebuild(outputs), is_inexact)
            self._assemble_rebuild = assemble
        return outputs, extras

    def _loss(self, outputs: list[Any], extras: list[Any], data: list[Any]) -> tuple[Any, Any]:
        rebuilt = self._assemble_rebuild(extras)(outputs)
        return self._problem.loss(rebuilt, rebuilt, Part(self._assemble_batch(data), 1, 0))


def _stage(
    name: str, traced: Any, probe: Callable[..., PyTree], depth: int, types: Sequence[PyTree]
) -> Stage:
    """Compile the probe with as many derivatives as JAX can take of it."""
    try:
        program = Program(functools.partial(probe, depth), *types)
    except Exception as error:
        # A callback or a while_loop inside a rule allows a gradient, and nothing beyond it.
        if not depth:
            raise
        return _stage(name, traced, probe, depth - 1, types)._replace(obstacle=first_line(error))
    return Stage(name, program, None, *custom_rules(traced), draws_random_numbers(traced))


def _types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _repeated(types: list[Any], copies: int) -> list[Any]:
    return [jax.ShapeDtypeStruct((copies * t.shape[0], *t.shape[1:]), t.dtype) for t in types]


def _leaves(layout: Layout, vector: np.ndarray | None) -> Arrays:
    return layout.split(np.zeros(layout.size) if vector is None else vector)


def _flat(arrays: Arrays | None) -> np.ndarray | None:
    return None if arrays is None else join(arrays)
