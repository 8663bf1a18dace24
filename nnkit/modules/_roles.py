"""The roles that another library's modules take once they are patched.

`amax_gain` and `shard` find them by these bases, as neither may import an integration.
"""


class ReturnsMixing:
    """A hyper-connection whose forward returns (post, comb, the sublayer's input)."""


class HoldsMixing:
    """A module that reads mHC's parameters in its forward, and calls the children named here."""

    _sublayer_names: tuple[str, ...] = ()


class WholeLayer:
    """A decoder layer without nnkit's mHC, which FSDP gathers whole."""


class LikeExperts:
    """A module with the parameters, the forward and the formula of `Experts`."""

    def _limit(self) -> float | None:
        raise NotImplementedError
