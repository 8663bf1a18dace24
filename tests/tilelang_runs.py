"""Chooses the tests that also run on the tilelang backend, and fits them to what it takes on a CPU."""

import functools
import os
import subprocess
from dataclasses import replace

import torch

from nnkit.backend import IMPLEMENTED
from tests.harness import IS_THOROUGH, map_tensors

NARROW = (torch.bfloat16, torch.float16)


def takes_part(item, has_gpu):
    """A generic test does if its op has kernels, and any other if it is marked."""
    params, mark = item.callspec.params, item.get_closest_marker("tilelang")
    if not has_gpu and (params.get("dtype") in NARROW or (mark and mark.kwargs.get("narrow"))):
        return False
    # Each stream count compiles every kernel anew. The other tests have 3 and 4.
    if not has_gpu and not IS_THOROUGH and "case" in params and params.get("streams", 1) not in (1, 8):
        return False
    return "tilelang" in IMPLEMENTED.get(params["case"].name, ()) if "case" in params else mark is not None


def in_float32(case):
    def inputs(*args, **kwargs):
        return map_tensors(lambda each: each.float() if each.dtype in NARROW else each, case.inputs(*args, **kwargs))

    return replace(case, inputs=inputs)


@functools.cache
def precompile_header(folder):
    """g++ would spend a second on TileLang's header for every kernel, and spends a tenth of that on the kernel."""
    from tilelang.env import TILELANG_TEMPLATE_PATH

    from nnkit.kernels.tilelang import launch

    header, own = folder / "header.h", folder / f"{os.getpid()}.h"
    own.write_text(f'#include "{TILELANG_TEMPLATE_PATH}/tl_templates/cpp/common.h"\n')
    subprocess.run(["g++", "-std=c++17", "-fPIC", *launch.CPU_FLAGS, own, "-o", f"{own}.gch"], check=True)
    # By renaming, because other workers may be reading them.
    os.replace(f"{own}.gch", f"{header}.gch")
    own.replace(header)
    launch.CPU_FLAGS.append(f"-include{header}")
