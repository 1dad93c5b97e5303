import ast
import graphlib
from pathlib import Path

import curvature
import optimizers
from curvature import extend

DOORS = {
    module.__name__: module.__all__
    for module in (curvature, curvature.likelihoods, curvature.preconditioners, extend)
}


def imports_from_curvature(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("curvature"):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((a.name, None) for a in node.names if a.name.startswith("curvature."))
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "curvature":
            yield "curvature", node.attr


def trespasses(source):
    return [
        pair for pair in imports_from_curvature(source) if pair[1] not in DOORS.get(pair[0], ())
    ]


def test_the_optimizers_import_only_the_public_names_of_curvature_and_of_extend():
    paths = list(Path(optimizers.__file__).parent.rglob("*.py"))
    assert len(paths) > 20
    assert not {path.name: found for path in paths if (found := trespasses(path.read_text()))}


def test_each_way_to_a_private_name_is_noticed():
    source = "from curvature._core import trees\nimport curvature._core\ncurvature._solvers"
    assert len(trespasses(source)) == 3


def test_no_module_imports_one_that_imports_it():
    root, graph = Path(optimizers.__file__).parents[1], {}
    paths = [path for name in ("curvature", "optimizers") for path in (root / name).rglob("*.py")]
    for path in paths:
        imports = [
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        ]
        names = {
            name for n in imports for a in n.names for name in (n.module, f"{n.module}.{a.name}")
        }
        graph[".".join(path.relative_to(root).with_suffix("").parts)] = names
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(paths)
