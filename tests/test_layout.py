"""The package's structure: which layer may import which, and what loads when."""

import ast
from pathlib import Path

import pytest

from tests.test_backend import run_python

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "functional": set(),
    "kernels": set(),
    "ops": {"backend", "functional"},
    "_diagnose": {"backend", "ops", "functional"},
    "modules": {"ops", "functional"},
    "optim": {"modules", "ops", "functional"},
    "distributed": {"optim", "modules", "ops", "functional"},
    "integrations": {"backend", "optim", "modules", "ops", "functional"},
}


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "nnkit" and len(name) > 1)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_run_one_way(layer):
    paths = list((ROOT / "nnkit" / layer).rglob("*.py"))
    assert paths
    for path in paths:
        assert set(imported_layers(path)) <= MAY_IMPORT[layer] | {layer}, path


def test_import_and_eager_use_load_no_optional_package():
    code = """
import sys, torch, nnkit
nnkit.MHCBlock(torch.nn.Identity(), 2)(torch.ones(4, 2)).sum().backward()
print(sorted({"triton", "tilelang", "torch_npu", "transformers"} & set(sys.modules)))
"""
    assert run_python(code).stdout.strip() == "[]"


def test_the_top_level_links_shadow_nothing(tmp_path):
    for name in ("functional", "kernels"):
        assert (ROOT / name).readlink() == Path("nnkit", name)
    # A folder without __init__.py yields to a real package of its name, even one later on the path.
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("print('the real one')")
    code = f"import sys; sys.path[:0] = [{str(ROOT)!r}, {str(tmp_path)!r}]; import kernels"
    assert run_python(code).stdout.strip() == "the real one"
    folders = {path.parent for path in (ROOT / "nnkit/kernels").rglob("*.py")}
    assert all((folder / "__init__.py").exists() for folder in folders)
