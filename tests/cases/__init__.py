"""The case table: each family's module lists its ops' cases in `CASES`."""

import importlib
import pkgutil

FAMILIES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").CASES
    for module in pkgutil.iter_modules(__path__)
    if module.name != "case"
}
CASES = {case.name: case for cases in FAMILIES.values() for case in cases}
