"""The case table: every module of this package lists a family's cases in `MODULES` or `OPTIMIZERS`."""

import importlib
import pkgutil

_FAMILIES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
MODULES = {case.name: case for family in _FAMILIES for case in getattr(family, "MODULES", ())}
OPTIMIZERS = {case.name: case for family in _FAMILIES for case in getattr(family, "OPTIMIZERS", ())}
