"""The rules of docs/architecture.md that a program can check."""

import ast
from collections import Counter

import pytest
from support import ROOT

PACKAGE = ROOT / "pyg_prefetch"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports(name):
    for node in ast.walk(MODULES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = name.split(".")[: -node.level] if node.level else []
            module = ".".join(filter(None, [*base, node.module]))
            yield from (module, *(f"{module}.{a.name}".lstrip(".") for a in node.names))


def reached(name):
    found, pending = set(), [name]
    while pending:
        new = set(imports(pending.pop())) - found
        found |= new
        pending += new & MODULES.keys()
    return found


def test_imports_run_one_way():
    assert [name for name in MODULES if name in reached(name)] == []


@pytest.mark.parametrize("name", sorted(MODULES.keys() - {"_internals"}))
def test_no_module_reads_anothers_private_names(name):
    nodes = list(ast.walk(MODULES[name]))
    used = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {n.attr for n in used if isinstance(n.ctx, ast.Store)}
    own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    standard = {"_replace", "_asdict", "_getframe"}
    private = {n.attr for n in used if n.attr[0] == "_" and not n.attr.endswith("__")}
    assert private - own - standard == set()
    members = (found.rpartition(".") for found in imports(name) if found not in MODULES)
    assert [member for module, _, member in members if module in MODULES and member[0] == "_"] == []


@pytest.mark.parametrize(
    ("folder", "strangers"),
    [
        ("_prefetch", ("_small_graphs", "_large_graph")),
        ("_small_graphs", "_large_graph"),
        ("_large_graph", "_small_graphs"),
    ],
)
def test_the_parts_of_the_product_can_be_read_alone(folder, strangers):
    known = {other for name in MODULES if name.startswith(folder) for other in reached(name)}
    assert [name for name in known if name.startswith(strangers)] == []


def test_no_name_is_defined_twice():
    definitions = (ast.FunctionDef, ast.ClassDef)
    names = Counter(
        node.name
        for tree in MODULES.values()
        for node in tree.body
        if isinstance(node, definitions)
    )
    assert [name for name, count in names.items() if count > 1] == []
