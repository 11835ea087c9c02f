"""What a user of the installed package relies on. .ci/check-install tries the ways to install it."""

import ast
import subprocess
import sys
from pathlib import Path

import stretto
from stretto import _native

IMPORT = """
import sys, torch, stretto
assert not {"transformers", "safetensors"} & {*sys.modules} and not torch.cuda.is_initialized()
print(stretto._native.opened_libraries())
"""


def test_importing_opens_no_library_and_needs_no_transformers():
    assert subprocess.check_output([sys.executable, "-c", IMPORT], text=True).strip() == "{}"


def declared_in(body):
    names = {getattr(each, "name", None) or each.target.id for each in body if not is_statement(each)}
    return sorted(names - {"__init__"})


def is_statement(node):
    return isinstance(node, ast.Import | ast.ImportFrom | ast.Expr)


def public_names(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def test_the_stubs_name_all_that_the_extension_has():
    package = Path(stretto.__file__).parent
    assert (package / "py.typed").exists()
    stubs = ast.parse((package / "_native.pyi").read_text()).body
    assert declared_in(stubs) == public_names(_native)
    for each in stubs:
        if isinstance(each, ast.ClassDef):
            assert declared_in(each.body) == public_names(getattr(_native, each.name))
