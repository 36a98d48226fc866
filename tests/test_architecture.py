"""The import rules of docs/architecture.md. They are checked on the source text, so lazy imports count too."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import seewhy

ROOT = Path(seewhy.__file__).parent
LAYERS = [
    "cli",
    "demo",
    "commands",
    "analysis",
    "report",
    "deploy",
    "training",
    "evaluation",
    "inference",
    "models",
    "data",
]
METHODS = ["nn", "saliency", "localization", "openset", "pacing", "decomposition", "contours"]
BASE = ["options", "schemas", "utils", "errors", "defaults"]
ALLOWED = {
    **{package: {*LAYERS[index:], *METHODS, *BASE} for index, package in enumerate(LAYERS)},
    **{package: {*METHODS, "utils", "errors", "defaults"} for package in METHODS},
    **{package: set(BASE[index:]) for index, package in enumerate(BASE)},
}
ALLOWED["cli"].add("__init__")  # the commands call the public API, which loads on first use


def read_sources():
    """Return each module's text by its name. A lazy package's imports are in its stub."""
    sources = {}
    for path in sorted([*ROOT.rglob("*.py"), *ROOT.rglob("*.pyi")]):
        name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        sources[name] = sources.get(name, "") + path.read_text(encoding="utf-8")
    return sources


def build_import_graph(sources):
    """Return the modules of `sources` that each one imports. A package appears as `package.__init__`."""

    def resolve_module(name):
        return next((module for module in (name, f"{name}.__init__") if module in sources), None)

    graph = {}
    for module, text in sources.items():
        imported = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                imported |= {resolve_module(alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                parent = module.split(".")[: -node.level] if node.level else []
                base = ".".join([*parent, *filter(None, [node.module])])
                imported |= {
                    resolve_module(f"{base}.{alias.name}") or resolve_module(base)
                    for alias in node.names
                    if alias.name != "__version__"
                }
        graph[module] = imported - {None, module}
    return graph


def find_upward_imports(graph):
    return {
        (module, imported)
        for module, imports in graph.items()
        for imported in imports
        if not module.startswith("seewhy.__") and imported.split(".")[1] not in ALLOWED[module.split(".")[1]]
    }


GRAPH = build_import_graph(read_sources())


def test_imports_follow_layer_order():
    assert find_upward_imports(GRAPH) == set()


def test_modules_have_no_import_cycle():
    assert sorted(TopologicalSorter(GRAPH).static_order()) == sorted(GRAPH)


def test_only_one_module_imports_accelerate_or_torch_distributed():
    pattern = re.compile(r"(from|import) accelerate|torch\.distributed")
    assert [name for name, text in read_sources().items() if pattern.search(text)] == ["seewhy.utils.distributed"]


def test_method_packages_have_no_import_cycle():
    packages = {package: set() for package in METHODS}
    for module, imports in GRAPH.items():
        if (package := module.split(".")[1]) in METHODS:
            packages[package] |= {name.split(".")[1] for name in imports} & set(METHODS) - {package}
    assert sorted(TopologicalSorter(packages).static_order()) == sorted(METHODS)


@pytest.mark.parametrize(
    "statement",
    [
        "import seewhy.cli.app",
        "from seewhy.cli import app",
        "from seewhy.cli.app import main",
        "def run():\n    from ..cli.app import main",
    ],
)
def test_checks_detect_every_form_of_import(statement):
    graph = build_import_graph({"seewhy.data.images": statement, "seewhy.cli.app": "import seewhy.data.images"})
    assert find_upward_imports(graph) == {("seewhy.data.images", "seewhy.cli.app")}
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


def test_star_import_provides_commands_but_no_packages():
    exec("from seewhy import *", names := {})
    assert {"train", "Classifier"} <= names.keys()
    assert not names.keys() & set(METHODS)
