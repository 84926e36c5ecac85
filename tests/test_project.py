"""The direction of imports, and the examples in the docs."""

import ast
import re
from pathlib import Path

import originals
import pytest
from support import python

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "lowgemm"

# A module may import from its own layer and from those before it.
LAYERS = [
    ["model"],
    ["reference"],
    ["cpu.codegen"],
    ["cpu.host", "cpu.arm_features"],
    ["cpu.isa"],
    ["cpu.kernels"],
    ["cpu.runtime"],
    ["cpu", "cuda"],
    ["selection"],
    ["api"],
    ["", "thread_control"],
    ["compat", "torch", "dask", "bench"],
    ["cli", "__main__"],
]


def layer_of(module):
    ranks = {
        f"lowgemm.{name}".rstrip("."): rank for rank, names in enumerate(LAYERS) for name in names
    }
    return ranks[max((name for name in ranks if f"{module}.".startswith(f"{name}.")), key=len)]


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        )
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith("lowgemm"):
                        assert layer_of(name) <= layer_of(module), f"{module} imports {name}"


def examples(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page",
    [x for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(x)],
    ids=lambda x: x.name,
)
def test_the_examples_on_a_page_run(page):
    code = "\n".join(examples(page))
    for name in {"torch", "dask"} & set(re.findall(r"import (\w+)", code)):
        originals.module(name)
    assert python(f"{code}\nprint('ran')").endswith("ran")
