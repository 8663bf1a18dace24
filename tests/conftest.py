"""Runs the kernels on the GPU if there is one, else in Triton's interpreter."""

import contextlib
import dataclasses
import fcntl
import functools
import gc
import importlib.util
import math
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import nnkit
from nnkit import _signature
from nnkit._diagnose import trial
from tests import tilelang_runs

# So that a test's third call with a signature already replays a plan.
_signature.CALLS_BEFORE_PLAN = 1
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    # Shrinking would compile a kernel for every candidate.
    phases=[Phase.explicit, Phase.generate] if HAS_GPU else list(Phase),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=200, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """The interpreter patches all of `triton.language` anew for each device function, in a third of its time."""
    if HAS_GPU or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    # It also builds a table of all dtypes for each value.
    look_up, remembered = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: (remembered if type(dtype) is interpreter.tl.dtype else look_up)(dtype)
    # And it works out whether each integer operation overflows, for an assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Keeps the example's token files out of the user's cache. Matplotlib keeps its fonts, which are slow to list."""
    folder = tmp_path_factory.mktemp("cache")
    if (fonts := Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "matplotlib")).is_dir():
        (folder / "matplotlib").symlink_to(fonts)
    os.environ["XDG_CACHE_HOME"] = str(folder)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


def pytest_collection_finish():
    # The interpreter and the compilers make objects by the million, and each full collection would walk all of torch.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    kept = []
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "tilelang" in (params.get("backend"), params.get("kernel_backend")):
            if not tilelang_runs.takes_part(item, HAS_GPU):
                continue
            if "case" in params and not HAS_GPU:
                params["case"] = tilelang_runs.in_float32(params["case"])
        kept.append(item)
    items[:] = kept


@contextlib.contextmanager
def forced(name, request):
    if name != "eager":
        pytest.importorskip(name)
    if name == "tilelang" and not HAS_GPU and hasattr(request.config, "cache"):
        tilelang_runs.precompile_header(request.config.cache.mkdir("tilelang"))
    with nnkit.use_backend(name):
        yield name


@pytest.fixture(params=["eager", "triton", "tilelang"])
def backend(request):
    """Forces each backend in turn, so that a fallback cannot pass for a kernel."""
    with forced(request.param, request) as name:
        yield name


@pytest.fixture(params=["triton", "tilelang"])
def kernel_backend(request):
    with forced(request.param, request) as name:
        yield name


@pytest.fixture
def cpu_backend(backend):
    """For faults in values, which raise only on a CPU."""
    if backend == "triton" and HAS_GPU:
        pytest.skip("the kernels take CPU tensors only in the interpreter")


@pytest.fixture
def triton_backend(request):
    with forced("triton", request):
        yield


@pytest.fixture
def tilelang_backend(request):
    with forced("tilelang", request):
        yield


@pytest.fixture
def poisoned_allocations():
    with trial.poisoned_allocations():
        yield


@pytest.fixture
def visible_allocations(monkeypatch):
    """A dispatch mode then sees what each launcher allocates, in place of one custom op."""
    monkeypatch.setattr("nnkit.ops._kernel.count_dispatch_modes", int)
    monkeypatch.setattr(_signature, "CALLS_BEFORE_PLAN", math.inf)


@pytest.fixture(autouse=True)
def _isolate(request):
    marks = {mark.name for mark in request.node.iter_markers()}
    if marks & {"gpu", "large"} and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    # A test may change what a plan or the choice of backend takes to be fixed.
    _signature.KNOWN.clear()
    if "monkeypatch" in request.fixturenames:
        # A launcher that a test has patched would see the rehearsals of a cold start too.
        request.getfixturevalue("monkeypatch").setattr("nnkit._rehearsal.take_calls", list)
    if "large" not in marks:
        yield
        return
    with Path(tempfile.gettempdir(), f"nnkit-large-tests-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()
