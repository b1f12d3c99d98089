import ast
from pathlib import Path

import pytest

import pyroem

PACKAGE = Path(pyroem.__file__).parent
# A module may import those on earlier lines. docs/architecture.md says what each is for.
LAYERS = """
    utils
    core
    kernels
    data
    distributions
    model
    programs diagnostics
    problems
    optimizers
    initialization
    search
    fitting
    analysis validation nn sklearn
    plot
    tools
"""
LAYER = {name: depth for depth, line in enumerate(LAYERS.strip().splitlines()) for name in line.split()}


def list_imports(nodes):
    """The parts of pyroem that the import statements among `nodes` name."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pyroem"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".")[1] for alias in node.names if alias.name.startswith("pyroem."))


@pytest.mark.parametrize("name", sorted({path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"}))
def test_imports_point_one_way(name):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for path in [*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/**/*.py")]:
        imported = set(list_imports(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))) - {name}
        assert {other for other in imported if LAYER[other] >= LAYER[name]} == set(), path


def test_plots_import_no_tools():
    """The tools draw themselves through `plot`, so this would close a circle."""
    assert not any("pyroem.tools" in path.read_text(encoding="utf-8") for path in PACKAGE.glob("plot/*.py"))


def test_only_data_knows_of_other_processes():
    users = {
        path.parent.name for path in PACKAGE.rglob("*.py") if "import torch.distributed" in path.read_text("utf-8")
    }
    assert users == {"data"}
