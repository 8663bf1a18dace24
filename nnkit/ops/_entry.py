"""An op's entry point. It checks the arguments and chooses the backend once for each signature."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from nnkit import backend as backends
from nnkit._rehearsal import foreseen, is_rehearsing
from nnkit._signature import KNOWN, remember, signature_of
from nnkit._torch import count_dispatch_modes, is_transformed

P = ParamSpec("P")
R = TypeVar("R")

_KERNELS = Path(__file__).parents[1] / "kernels"


def op(
    definition: Callable[P, R],
    check: Callable[..., None],
    *,
    limit: Callable[..., str | None] | None = None,
    any_dtype: Sequence[str] = (),
    definition_on: tuple[str, ...] = (),
    runs_eager: bool = False,
) -> Callable[[Callable[..., Any]], Callable[P, R]]:
    """Turn `fused(backend, *arguments)` into an op with the signature of its definition.

    `check`, `limit` and `fused` get every argument, by position. `limit` gives the reason why the kernels decline a
    call, or None. The first two may read only the arguments' signature, since they are not asked again.

    A backend has the op if it has a file where the definition's lies. The backends `definition_on` leave it to torch
    by design. The tensors `any_dtype` have no say in the choice. Only with `runs_eager` does `fused` get the eager
    backend's calls too.
    """
    name, signature = definition.__name__, inspect.signature(definition)
    parameters = list(signature.parameters.values())
    keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    positional = len(parameters) - len(keywords)
    # Kernels compile anew for an int where they had a float.
    floats = [at for at, each in enumerate(parameters) if each.annotation in (float, float | None)]
    deciding = [at for at, each in enumerate(parameters) if each.name not in any_dtype]
    file = Path(*definition.__module__.split(".")[-2:]).with_suffix(".py")
    backends.IMPLEMENTED[name] = tuple(each for each in backends.KERNEL_BACKENDS if (_KERNELS / each / file).exists())
    backends.BY_DEFINITION[name] = definition_on

    def tensors_in(arguments: list[Any]) -> list[Tensor]:
        groups = [arguments[at] if isinstance(arguments[at], (list, tuple)) else [arguments[at]] for at in deciding]
        return [each for group in groups for each in group if isinstance(each, Tensor)]

    def choose(arguments: list[Any]) -> str:
        check(*arguments)
        return backends.select(name, tensors_in(arguments), None if limit is None else limit(*arguments))

    def decorate(fused: Callable[..., Any]) -> Callable[P, R]:
        launch = getattr(fused, "launch", None)

        def enter(arguments: list[Any]) -> Any:
            is_traced = torch.compiler.is_compiling() or is_transformed()
            found = None if is_traced else signature_of(arguments)
            backend = None if found is None else KNOWN.get((name, backends.setting.name, found))
            if is_new := backend is None:
                backend = choose(arguments)
                if backend == "eager" and not runs_eager:
                    named = dict(zip(keywords, arguments[positional:], strict=True))
                    return definition(*arguments[:positional], **named)
                if found is not None and backend != "eager" and not is_rehearsing():
                    remember((name, backends.setting.name, found), backend)
            for at in floats:
                if arguments[at] is not None:
                    arguments[at] = float(arguments[at])
            if found is not None and launch is not None and not count_dispatch_modes():
                return launch(found, (backend, *arguments))
            # Without a backward or parameters an op is one launcher as a rule, which is rehearsed by itself.
            if is_new and backend == "triton" and not is_traced and any(t.requires_grad for t in tensors_in(arguments)):
                with foreseen(fused, backend, *arguments):
                    return fused(backend, *arguments)
            return fused(backend, *arguments)

        # torch.compile keeps a few graphs for each code object, which the ops must not share.
        enter.__code__ = enter.__code__.replace(co_name=name, co_qualname=name)
        entry = _with_parameters_of(definition, enter)
        # Pickles name an op by this path.
        entry.__module__ = "nnkit.ops"
        return entry

    return decorate


def _with_parameters_of(definition: Callable[P, R], enter: Callable[[list[Any]], Any]) -> Callable[P, R]:
    """A function that lists its arguments for `enter`. Python binds them many times as fast as a loop would."""
    name, parameters = definition.__name__, inspect.signature(definition).parameters
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters.values()])
    scope: dict[str, Any] = {"_enter": enter}
    exec(f"def {name}{bare}: return _enter([{', '.join(parameters)}])", scope)
    copied = ("__doc__", "__annotations__", "__defaults__", "__kwdefaults__")
    # A decorator's wrapper, such as `no_grad`'s, has no defaults of its own.
    return functools.update_wrapper(scope[name], inspect.unwrap(definition), copied, ())
