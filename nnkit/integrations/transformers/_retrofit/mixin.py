"""A family's classes are not known ahead, so their retrofitted subclasses are made when first needed."""

import functools
from typing import Any


class Mixin:
    """Goes ahead of a transformers class. Pickles name the mixins and `_blank`, so none of them can move."""

    _bases: tuple[type, type]

    @staticmethod
    def _attributes(original: Any) -> dict[str, Any]:
        """What the subclass has besides. It may have another `__qualname__` and `__module__`."""
        return {}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _blank, self._bases, self.__getstate__()


@functools.cache
def subclass(mixin: type[Mixin], original: type) -> Any:
    # By these names transformers finds a model's loss, its weight conversions and the layers not to split.
    attributes: dict[str, Any] = {"__qualname__": original.__name__, "__module__": original.__module__}
    attributes |= mixin._attributes(original) | {"_bases": (mixin, original)}
    return type(attributes["__qualname__"], (mixin, original), attributes)


def _blank(mixin: type, original: type) -> Any:
    return object.__new__(subclass(mixin, original))
