"""Imports run one way. docs/building.md describes the layers."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "python" / "fp8moe"
# Each may import only those before it.
LAYERS = """
    runtime formats spec reference backends prepare impls api nn distributed
    checkpoint integrations benchmark __init__ cli __main__
""".split()  # noqa: SIM905
BACKENDS = ("reference", "sm80", "sm90", "triton")


def imports():
    """(the importing module, what it imports), each as its path of names below fp8moe."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            for package, *rest in (f"{name}.__init__".split(".") for name in names):
                if package == "fp8moe":
                    yield path.relative_to(PACKAGE).with_suffix("").parts, rest if rest[0] in LAYERS else ["__init__"]


def test_each_layer_imports_only_earlier_ones():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(LAYERS)
    assert not [(user, used) for user, used in imports() if LAYERS.index(used[0]) > LAYERS.index(user[0])]


def test_back_ends_do_not_import_each_other():
    between = [(user[1], used[1]) for user, used in imports() if user[0] == used[0] == "backends"]
    assert {user for user, used in between if used in BACKENDS and used != user} == {"registry"}
