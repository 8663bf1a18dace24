"""The case table: every module of this package lists its ops' cases in `CASES`."""

import importlib
import pkgutil

CASES = {
    case.name: case
    for module in pkgutil.iter_modules(__path__)
    for case in getattr(importlib.import_module(f"{__name__}.{module.name}"), "CASES", ())
}
