"""The public names and signatures are those recorded in public_api.txt.

After adding to them, rewrite the record with `python -m tests.test_public_api`.
"""

import dataclasses
import enum
import inspect
from pathlib import Path

import curvature
import optimizers

RECORD = Path(__file__).with_name("public_api.txt")
MODULES = curvature, curvature.likelihoods, curvature.preconditioners, optimizers
BUILT_BY_THE_LIBRARY = (
    curvature.Form,
    curvature.Influence,
    curvature.Posterior,
    optimizers.LeastSquaresResult,
    optimizers.LocalModel,
)
OPERATIONS = {
    f"__{name}__"
    for name in ("call", "matmul", "add", "radd", "sub", "mul", "rmul", "truediv", "neg")
}


class DefaultPart:
    """Shows a default by its name alone, since its fields or arguments have their own line."""

    def __init__(self, part):
        self.name = part.__name__ if inspect.isfunction(part) else f"{type(part).__name__}(...)"

    def __repr__(self):
        return self.name


def signature_of(function):
    """Leave out the annotations, which print differently in each version of Python and JAX."""

    def plain(parameter):
        default = parameter.default
        if dataclasses.is_dataclass(default) or inspect.isfunction(default):
            default = DefaultPart(default)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([plain(p) for p in parameters if not p.name.startswith("_")])


def describe_class(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
        return
    is_protocol = any(base.__name__ == "Protocol" for base in cls.__bases__)
    if cls in BUILT_BY_THE_LIBRARY:
        yield from (f"{name}.{field}" for field in signature_of(cls).parameters)
    else:
        yield name if is_protocol else f"{name}{signature_of(cls)}"
    if cls is curvature.Operator:
        yield from (f"{name}.{field}" for field in vars(cls(abs, like=1.0)) if field[0] != "_")
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("curvature", "optimizers"))]
    for attribute in sorted({attribute for base in ours for attribute in vars(base)}):
        if not attribute.startswith("_") or attribute in OPERATIONS:
            member = getattr(cls, attribute)
            if inspect.isfunction(member):
                yield f"{name}.{attribute}{signature_of(member)}"
            elif isinstance(member, property):
                yield f"{name}.{attribute}"


def public_objects():
    for module in MODULES:
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def describe_api():
    for name, value in public_objects():
        if inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield name if inspect.ismodule(value) else f"{name}{signature_of(value)}"


def test_no_recorded_name_or_signature_has_changed():
    assert not sorted(set(RECORD.read_text().splitlines()) - set(describe_api()))


def test_every_public_name_is_recorded():
    assert not sorted(set(describe_api()) - set(RECORD.read_text().splitlines()))


def test_every_public_name_has_a_docstring():
    def is_documented(value):
        # Named tuples and dataclasses get their signature as a docstring if they have none.
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")

    assert not [name for name, value in public_objects() if not is_documented(value)]


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in describe_api()))
