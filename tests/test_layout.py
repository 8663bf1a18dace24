"""The package's structure: which layer may import which, and what loads when."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch

from nnkit.backend import IMPLEMENTED
from tests.cases import CASES
from tests.kernel_names import KERNEL_NAMES
from tests.test_backend import run_python

ROOT = Path(__file__).parents[1]
# Helpers that stand above the layers, which any may import.
SHARED = {"_autograd", "_checks", "_precision", "_rehearsal", "_shards", "_signature", "_torch"}
MAY_IMPORT = {
    "functional": set(),
    "kernels": set(),
    "ops": {"backend", "functional"},
    "_diagnose": {"backend", "ops", "functional"},
    "modules": {"ops", "functional"},
    "data": {"modules"},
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
        assert set(imported_layers(path)) <= MAY_IMPORT[layer] | SHARED | {layer}, path


def test_every_launch_is_of_a_kernel_that_a_plan_records():
    for path in (ROOT / "nnkit/kernels/triton").rglob("*.py"):
        assert set(re.findall(r"^ +(_\w+)\[.*\]\(", path.read_text(), re.MULTILINE)) <= KERNEL_NAMES["triton"], path


def test_shared_helpers_import_no_layer():
    for name in SHARED:
        assert set(imported_layers(ROOT / "nnkit" / f"{name}.py")) <= SHARED, name


def private_torch_names(path):
    """Private names that are reached through `torch`, or that a tensor or a module has."""
    held = {*dir(torch.Tensor), *dir(torch.nn.Module())} - {"_apply", "_load_from_state_dict"}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            dotted = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            dotted = [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            dotted = [f"torch.{node.attr}" if node.attr in held else ast.unparse(node)]
        else:
            continue
        yield from (name for name in dotted if re.match(r"(torch|nn|dist|forward_ad)\b.*\._(?!_)", name))


def test_private_torch_names_live_in_one_file():
    using = {path.relative_to(ROOT): set(private_torch_names(path)) for path in (ROOT / "nnkit").rglob("*.py")}
    assert using.pop(Path("nnkit/_torch.py"))
    assert {path: names for path, names in using.items() if names} == {}


@pytest.mark.parametrize("op", IMPLEMENTED)
def test_an_op_has_one_path_in_every_layer(op):
    *_, family, file = CASES[op].definition.__module__.split(".")
    # A variant, such as scaled_silu_and_mul, shares the file of its op.
    variants = {"engram_rows": "hash", "scaled_silu_and_mul": "silu_and_mul", "silu_and_mul_quant": "quantize"}
    assert file in (op, op.removeprefix(f"{family}_"), variants.get(op))
    assert getattr(importlib.import_module(f"nnkit.ops.{family}.{file}"), op) is CASES[op].op
    assert (ROOT / f"nnkit/kernels/triton/{family}/{file}.py").exists() and (ROOT / "tests" / family).is_dir()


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
