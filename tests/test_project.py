"""The direction of imports, and the examples in the docs."""

import ast
import graphlib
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
    ["reference", "selection"],
    ["cpu.codegen"],
    ["cpu.host", "cpu.arm_features", "cpu.abi"],
    ["cpu.isa"],
    ["cpu.operands"],
    ["cpu.epilogue", "cpu.layer_memory", "cpu.filter_memory"],
    ["cpu.methods", "cpu.attention"],
    ["cpu.runtime", "cpu.catalog", "cpu.checking"],
    ["cpu.program"],
    ["cpu.binding"],
    ["cpu", "cuda"],
    ["dispatch"],
    ["graph"],
    ["api"],
    ["", "thread_control"],
    ["compat", "torch", "dask", "bench"],
    ["cli", "__main__"],
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def is_within(module, *packages):
    return any(f"{module}.".startswith(f"lowgemm.{name}".rstrip(".") + ".") for name in packages)


def layer_of(module):
    ranks = {name: rank for rank, names in enumerate(LAYERS) for name in names}
    return ranks[max((name for name in ranks if is_within(module, name)), key=len)]


def imports_of(module):
    """Wherever they stand: in a function, under `TYPE_CHECKING`, or in `import_module`."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            names += [name if name in MODULES else node.module for name in whole]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [x.value for x in node.args if isinstance(x, ast.Constant)]
    return {name for name in names if name in MODULES} - {module}


IMPORTS = {module: imports_of(module) for module in MODULES}


def test_imports_point_one_way():
    pairs = [(module, name) for module in IMPORTS for name in IMPORTS[module]]
    assert [(module, name) for module, name in pairs if layer_of(name) > layer_of(module)] == []


def test_no_imports_form_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()


def test_the_adapters_keep_out_of_the_engine():
    adapters = [module for module in MODULES if is_within(module, "torch", "compat", "dask")]
    used = {name for module in adapters for name in IMPORTS[module]}
    assert "lowgemm.api.adapters" in used
    assert [name for name in used if is_within(name, "cpu", "cuda", "dispatch")] == []


def examples(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page",
    [x for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(x)],
    ids=lambda x: x.name,
)
@pytest.mark.thorough
def test_the_examples_on_a_page_run(page):
    code = "\n".join(examples(page))
    for name in {"torch", "dask"} & set(re.findall(r"import (\w+)", code)):
        originals.module(name)
    assert python(f"{code}\nprint('ran')").endswith("ran")
