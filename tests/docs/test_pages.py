"""The README and the manual, run and followed as a reader would."""

import ast
import functools
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    """Return the Python blocks, padded so that a traceback gives the line in the page."""
    text = read(page)
    blocks = re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@functools.cache
def run(page):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        exec(compile(block, ROOT / page, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
@pytest.mark.rotating
def test_the_python_blocks_of_a_page_run_in_order(page):
    run(page)


def test_the_readme_trains_its_model():
    # The loss starts at 0.5.
    assert run("README.md")["state"].info.loss < 1e-4


def test_the_first_block_of_the_readme_needs_no_extras():
    requirements = tomllib.loads(read("pyproject.toml"))["project"]["dependencies"]
    installed = {"curvature", "optimizers", *(re.match(r"\w+", line)[0] for line in requirements)}
    imported = set()
    for node in ast.walk(ast.parse(blocks_of("README.md")[0])):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    assert {"optimizers"} <= {name.partition(".")[0] for name in imported} <= installed


def test_the_readme_links_to_every_page_and_to_no_missing_file():
    linked = set(re.findall(r"\]\((?!https?:)([^)#]+)", read("README.md")))
    assert set(PAGES) - linked == {"README.md", "docs/index.md"}
    assert not [path for path in linked if not (ROOT / path).exists()]
