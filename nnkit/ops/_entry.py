"""An op's entry point. It checks the arguments and chooses the backend once for each signature."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from nnkit import backend as backends
from nnkit._signature import KNOWN, remember, signature_of
from nnkit._torch import is_transformed

P = ParamSpec("P")
R = TypeVar("R")

_KERNELS = Path(__file__).parents[1] / "kernels"


def op(
    definition: Callable[P, R],
    check: Callable[..., None],
    *,
    limit: Callable[..., str | None] | None = None,
    any_dtype: Sequence[str] = (),
    has_backends: tuple[str, ...] | None = None,
    runs_eager: bool = False,
) -> Callable[[Callable[..., Any]], Callable[P, R]]:
    """Turn `fused(backend, *arguments)` into an op with the signature of its definition.

    `check`, `limit` and `fused` get every argument, by position. `limit` gives the reason why the kernels decline a
    call, or None. The first two may read only the arguments' signature, since they are not asked again.

    A backend has the op if it has a file where the definition's lies, unless `has_backends` lists them. The tensors
    `any_dtype` have no say in the choice. Only with `runs_eager` does `fused` get the eager backend's calls too.
    """
    name, signature = definition.__name__, inspect.signature(definition)
    parameters = list(signature.parameters.values())
    names, defaults = list(signature.parameters), [each.default for each in parameters]
    positional = sum(each.kind is not each.KEYWORD_ONLY for each in parameters)
    required, place = defaults.count(inspect.Parameter.empty), {each: at for at, each in enumerate(names)}
    # Kernels compile anew for an int where they had a float.
    floats = [at for at, each in enumerate(parameters) if each.annotation in (float, float | None)]
    deciding = [at for at, each in enumerate(names) if each not in any_dtype]
    file = Path(*definition.__module__.split(".")[-2:]).with_suffix(".py")
    backends.IMPLEMENTED[name] = has_backends or tuple(
        each for each in backends.KERNEL_BACKENDS if (_KERNELS / each / file).exists()
    )

    def choose(arguments: list[Any]) -> str:
        check(*arguments)
        groups = [arguments[at] if isinstance(arguments[at], (list, tuple)) else [arguments[at]] for at in deciding]
        tensors = [each for group in groups for each in group if isinstance(each, Tensor)]
        return backends.select(name, tensors, None if limit is None else limit(*arguments))

    def decorate(fused: Callable[..., Any]) -> Callable[P, R]:
        def entry(*args: Any, **kwargs: Any) -> Any:
            given = len(args)
            arguments, fits = [*args, *defaults[given:]], given <= positional
            for keyword, value in kwargs.items():
                if fits := fits and keyword in place and place[keyword] >= given:
                    arguments[place[keyword]] = value
            if not fits or (given < required and any(each not in kwargs for each in names[given:required])):
                # Python words the error.
                return definition(*args, **kwargs)

            found = None if torch.compiler.is_compiling() or is_transformed() else signature_of(arguments)
            backend = None if found is None else KNOWN.get((name, backends.setting.name, found))
            if backend is None:
                backend = choose(arguments)
                if backend == "eager" and not runs_eager:
                    return definition(*args, **kwargs)
                if found is not None and backend != "eager":
                    remember((name, backends.setting.name, found), backend)
            for at in floats:
                if arguments[at] is not None:
                    arguments[at] = float(arguments[at])
            return fused(backend, *arguments)

        # torch.compile keeps a few graphs for each code object, which the ops must not share.
        entry.__code__ = entry.__code__.replace(co_name=name, co_qualname=name)
        functools.update_wrapper(entry, definition, ("__name__", "__qualname__", "__doc__", "__annotations__"), ())
        # Pickles name an op by this path.
        entry.__module__ = "nnkit.ops"
        return entry

    return decorate
