"""The package keeps the layout that docs/architecture.md describes."""

import ast
import re
from collections import Counter

from tests.training.runs import ROOT

PACKAGE = ROOT / "amnn"
MODULES = sorted(PACKAGE.rglob("*.py"))
ORDER = re.findall(r"(?m)^\| `amnn/(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))


def test_imports_only_point_down_the_list():
    """A package's `__init__.py` may gather documented names from anywhere."""
    assert {*ORDER} == {path.relative_to(PACKAGE).parts[0] for path in MODULES if path.parent != PACKAGE}
    for path in MODULES:
        if path.parent != PACKAGE and path.name != "__init__.py":
            allowed = ORDER[ORDER.index(path.relative_to(PACKAGE).parts[0]) :]
            imported = re.findall(r"(?m)^\s*from amnn\.(\w+)", path.read_text(encoding="utf-8"))
            assert {*imported} <= {*allowed}, path


def test_folders_are_small_and_every_module_says_what_it_is():
    counts = Counter(path.parent for path in MODULES)
    assert counts[PACKAGE] <= 4 and max(counts.values()) <= 14
    for path in MODULES:
        summary = (ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or "").partition("\n")[0]
        assert summary.startswith(("This ", "amnn ")) and summary.endswith("."), path
