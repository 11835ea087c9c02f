"""The rules of docs/architecture.md that the compiler does not enforce."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_BELOW_DEVICES = {"stretto", "support", "program", "backend", "kernels"}
MAY_INCLUDE = {
    "include": {"stretto"},
    "kernels": {"stretto", "kernels"},
    "src/support": {"stretto", "support"},
    "src/program": {"stretto", "support", "program", "kernels"},
    "src/backend": _BELOW_DEVICES,
    "src/cpu": _BELOW_DEVICES | {"cpu"},
    "src/cuda": _BELOW_DEVICES | {"cuda"},
    "src/cuda/jit": {"support", "cuda"},
    "src/engine": _BELOW_DEVICES | {"engine", "cpu", "cuda"},
    "src/ops": _BELOW_DEVICES | {"ops", "engine"},
    "src/serve": {"stretto", "support", "serve"},
}
SHARED_BY_KERNELS = ["common", "sm90"]  # Each may include those before it.

# The parts of the Python package, from the bottom up. Each may import its own level and those before it.
PYTHON_LEVELS = [
    {"_native", "_fusion_errors"},
    {"_core", "_packed", "_quantized"},
    {"_tracing", "fn"},
    {"_ops"},
    {"optim", "flex_attention", "recurrent", "_graph", "_schedule"},
    {"_patching"},
    {"hf"},
    {"_patch", "_quantize_model", "_saving"},
    {"_serving"},
    {"_server"},
    {"__init__", "server"},
    {"_cli"},
    {"__main__"},
]
PACKAGE = ROOT / "python/stretto"


def sources_in(folder, pattern="*.[ch][pu][ph]"):
    return {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / folder).rglob(pattern)}


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_dependencies_point_one_way(folder):
    found = [
        (name, included)
        for name, source in sources_in(folder).items()
        for included in re.findall(r'^#include "(\w+)/', source, re.MULTILINE)
    ]
    assert found and [each for each in found if each[1] not in MAY_INCLUDE[folder]] == []


def test_every_folder_of_src_has_its_rule():
    assert {f"src/{each.name}" for each in (ROOT / "src").iterdir() if each.is_dir()} <= MAY_INCLUDE.keys()


@pytest.mark.parametrize(
    "folder", sorted(each.name for each in (ROOT / "kernels").iterdir() if each.is_dir())
)
def test_kernel_families_include_only_their_own_and_the_shared_headers(folder):
    is_shared = folder in SHARED_BY_KERNELS
    allowed = {
        folder,
        *(SHARED_BY_KERNELS[: SHARED_BY_KERNELS.index(folder)] if is_shared else SHARED_BY_KERNELS),
    }
    found = [
        (name, included)
        for name, source in sources_in(f"kernels/{folder}").items()
        for included in re.findall(r'^#include "kernels/(\w+)', source, re.MULTILINE)
    ]
    assert found and [each for each in found if each[1] not in allowed] == []


def python_parts():
    """The package's top-level modules and folders. `_native` is known by its stub."""
    return {
        path.relative_to(PACKAGE).parts[0].partition(".")[0]
        for path in PACKAGE.rglob("*.py*")
        if path.suffix != ".pyc"
    }


def parts_imported_by(source):
    """Includes imports inside functions. A name that the package itself exports counts as `__init__`."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports must be absolute"
            modules += [f"{node.module}.{each.name}" for each in node.names]
    paths = [[*each.split("."), "__init__"] for each in modules]
    known = set().union(*PYTHON_LEVELS)
    return {path[1] if path[1] in known else "__init__" for path in paths if path[0] == "stretto"}


def test_every_part_of_the_python_package_has_its_level():
    assert python_parts() == set().union(*PYTHON_LEVELS)


def test_python_imports_point_one_way():
    level_of = {part: level for level, parts in enumerate(PYTHON_LEVELS) for part in parts}
    found = [
        (name, Path(name).parts[2].removesuffix(".py"), imported)
        for name, source in sources_in("python/stretto", "*.py").items()
        for imported in parts_imported_by(source)
    ]
    upward = [(name, imported) for name, own, imported in found if level_of[imported] > level_of[own]]
    assert len(found) > 100 and upward == []


def test_no_two_headers_define_a_type_of_one_name():
    """The linker would silently keep one destructor for both."""
    names = collections.Counter(
        (re.search(r"^namespace (\S+)", source, re.MULTILINE)[1], name)
        for source in sources_in("src", "*.hpp").values()
        for name in re.findall(r"^(?:struct|class|enum class) (\w+)[^;]*?{", source, re.MULTILINE)
    )
    assert len(names) > 50 and [name for name, count in names.items() if count > 1] == []
