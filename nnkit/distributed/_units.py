"""Divides a model into FSDP units, each of which has one dtype. Nothing here changes the model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from nnkit.modules.mhc import _Mixer
from nnkit.modules.mhc_stack import MHCStack


class Unit(NamedTuple):
    """Modules whose parameters are gathered together. A `wide` unit is exempt from the precision policy."""

    modules: list[nn.Module]
    wide: bool


class _Place(NamedTuple):
    """A parameter, and the units around one of the modules that hold it, innermost last."""

    name: str
    param: Tensor
    units: tuple[nn.Module, ...]


def is_callable(module: nn.Module) -> bool:
    """FSDP gathers when a unit is called, which a container such as `nn.ModuleList` never is."""
    return type(module).forward is not nn.Module.forward or "forward" in module.__dict__


def plan_units(model: nn.Module, named: list[nn.Module], kept: list[nn.Module], ignored: set[Tensor]) -> list[Unit]:
    """The units, inner ones first. A parameter belongs to the innermost around it, unless it is `ignored`."""
    mhc = [module for module in model.modules() if isinstance(module, (MHCStack, _Mixer))]
    inside_kept = {inner for module in kept for inner in module.modules()}
    layers = [layer for module in mhc for layer in _callable_children(module)]
    wide = dict.fromkeys([model, *named], False) | {layer: layer in inside_kept for layer in layers}
    wide |= dict.fromkeys(named, False) | dict.fromkeys([*mhc, *kept], True)

    def places() -> list[_Place]:
        return [place for place in _places(model, "", (), wide) if place.param not in ignored]

    def drop_empty(spared: Iterable[nn.Module]) -> None:
        for module in wide.keys() - {model, *spared, *(place.units[-1] for place in places())}:
            del wide[module]

    # A block with hooks would run unfused, so its stack gathers for it, even through a wrapper.
    drop_empty(spared=mhc)
    homes: dict[nn.Module, set[nn.Module]] = {}
    for place in places():
        homes.setdefault(place.units[-1], set()).update(place.units[-2:-1])
    for block, outer in homes.items():
        if (
            isinstance(block, _Mixer)
            and block not in named
            and {isinstance(each, MHCStack) for each in outer} == {True}
        ):
            del wide[block]
    drop_empty(spared=())

    while dissolved := _in_the_way_of_ties(places(), wide):
        del wide[dissolved[0]]
    groups = _joined_by_ties(places(), wide)
    _check_parameters(places(), groups)

    depths = dict.fromkeys(wide, 0)
    for place in places():
        for depth, unit in enumerate(place.units):
            depths[unit] = max(depths[unit], depth)
    ordered = [module for module in model.modules() if module in wide and groups[module][0] is module]
    ordered.sort(key=lambda module: -max(depths[member] for member in groups[module]))
    return [Unit(groups[module], wide[module]) for module in ordered]


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_callable(child) else _callable_children(child)


def _places(
    module: nn.Module, prefix: str, around: tuple[nn.Module, ...], units: dict[nn.Module, bool]
) -> Iterator[_Place]:
    around = (*around, module) if module in units else around
    for name, param in module.named_parameters(recurse=False):
        yield _Place(prefix + name, param, around)
    for name, child in module.named_children():
        yield from _places(child, f"{prefix}{name}.", around, units)


def _ties(places: list[_Place]) -> list[list[_Place]]:
    """The places of each parameter that more than one unit claims."""
    by_param: dict[Tensor, list[_Place]] = {}
    for place in places:
        by_param.setdefault(place.param, []).append(place)
    return [tie for tie in by_param.values() if len({place.units[-1] for place in tie}) > 1]


def _in_the_way_of_ties(places: list[_Place], wide: dict[nn.Module, bool]) -> list[nn.Module]:
    """Units that share a parameter and can become part of the unit around them, innermost first."""
    nests = sorted((place.units for tie in _ties(places) for place in tie), key=len, reverse=True)
    return [units[-1] for units in nests if len(units) > 1 and wide[units[-1]] == wide[units[-2]]]


def _joined_by_ties(places: list[_Place], wide: dict[nn.Module, bool]) -> dict[nn.Module, list[nn.Module]]:
    """Each unit's group. Neighbours that share a parameter, such as two sublayers of a stack, are gathered as one."""
    groups = {unit: [unit] for unit in wide}
    for first, *others in _ties(places):
        for other in others:
            one, another = first.units[-1], other.units[-1]
            if groups[one] is groups[another]:
                continue
            if wide[one] != wide[another] or one in other.units or another in first.units:
                raise ValueError(
                    f"model: expected {first.name} and {other.name}, which are tied, in units that can be merged, "
                    "got a float32 unit around only one of them"
                )
            joined = groups[one] + groups[another]
            groups.update(dict.fromkeys(joined, joined))
    return groups


def _check_parameters(places: list[_Place], groups: dict[nn.Module, list[nn.Module]]) -> None:
    """FSDP would refuse these once it had sharded half the model, or at the first forward."""
    first_trained: dict[nn.Module, _Place] = {}
    for place in places:
        name, param = place.name, place.param
        if param.ndim == 0 or not param.is_contiguous():
            raise ValueError(
                f"{name}: expected a contiguous parameter with a dimension to shard, "
                f"got shape {list(param.shape)} and strides {list(param.stride())}"
            )
        first = first_trained.setdefault(groups[place.units[-1]][0], place) if param.requires_grad else place
        if first.param.dtype != param.dtype:
            raise TypeError(
                f"{name}: expected {first.param.dtype} like {first.name} in the same unit, got {param.dtype}. "
                "Name one of their modules in `units` or `keep_float32`"
            )
