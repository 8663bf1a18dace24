"""What the generic suites need to know about a module or an optimizer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

from hypothesis import strategies as st

import nnkit


@dataclass(frozen=True, kw_only=True)
class Case:
    # The class's name in nnkit.
    name: str
    # The values of each setting. The first is the example's, and differs from the default where it can.
    choices: dict
    # Settings that must be drawn together. Each entry compiles anew on a GPU, so they are few.
    sizes: tuple = ({},)
    # TileLang has kernels for all of its ops.
    tilelang: bool = False

    @property
    def example(self):
        return self.sizes[0] | {name: values[0] for name, values in self.choices.items()}

    def settings(self, any_size=True):
        chosen = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in self.choices.items()})
        return st.builds(dict.__or__, st.sampled_from(self.sizes if any_size else self.sizes[:1]), chosen)


@dataclass(frozen=True, kw_only=True)
class ModuleCase(Case):
    """Its functions get the settings as a namespace, and the state as the state dict with each `expert_counts`."""

    # inputs(make: Maker, settings) -> forward's keyword arguments, the optional ones too.
    inputs: Callable
    # reference(state, settings, **inputs) -> the outputs, from the functional layer. It advances a cache and counts.
    reference: Callable
    # constructor(**settings, device=, dtype=), where that is not the class.
    constructor: Callable | None = None
    # The optional inputs, and whether a call has each unless it says otherwise.
    options: dict = field(default_factory=dict)
    # Inputs whose gradients are checked.
    differentiable: tuple = ("x",)
    # Settings that are attributes of the module or its parts, and may change between calls.
    changeable: tuple = ()
    # values[end of a key](make, shape) -> a tensor's random values, where the usual normal ones do not suit.
    values: dict = field(default_factory=dict)
    # The ends of the keys that casts leave in float32.
    float32: tuple = ()
    # steady(state, settings, **inputs) -> a bool per token. The others are near a tie or a kink, and are drawn again.
    steady: Callable | None = None
    # It has the mHC projection, which may round `fn` to TF32 for 16-bit activations.
    tf32: bool = False
    # It rounds to 16 bits between its steps, and the kernels may do so elsewhere than the definition.
    rounds_inside: bool = False
    # The last leading dimension is a sequence: forward takes `document_ids` and a cache.
    sequential: bool = False
    # What `new_cache` takes besides the batch's shape.
    cache_settings: dict = field(default_factory=dict)
    # How many dimensions the outputs have before the leading ones.
    outer_dimensions: int = 0
    # What the example's settings need, so that forward's positional arguments alone decide its result.
    positional: dict = field(default_factory=dict)

    def build(self, settings, **placement):
        return (self.constructor or getattr(nnkit, self.name))(**settings, **placement)

    def draw_inputs(self, make, settings, flipped=()):
        inputs = self.inputs(make, SimpleNamespace(**settings))
        return {name: value for name, value in inputs.items() if self.options.get(name, True) != (name in flipped)}


@dataclass(frozen=True, kw_only=True)
class OptimizerCase(Case):
    # The shapes of two parameters.
    shapes: tuple
    # read_state(param, optimizer.state[param] or {}, group) -> a dict of tensors, whatever form they are kept in.
    read_state: Callable
    # reference(weight, grad, state, group) takes one step in place, from the functional layer.
    reference: Callable
    # steady(grad, state, group) -> whether the step is clear of any threshold.
    steady: Callable = lambda grad, state, group: True
    # constructor(groups, **settings), where that is not the class.
    constructor: Callable | None = None
    # Arguments that are no settings of a group, and have tests of their own.
    tested_apart: tuple = ()
    # Its update is itself made in 16 bits.
    rounds_inside: bool = False
    # Settings that a scheduler may change between steps.
    changeable: tuple = ()
    # The setting that gives the dtype in which a part of the state is kept.
    state_dtypes: dict = field(default_factory=dict)
    # The backends that take a sparse gradient.
    sparse_on: tuple = ()
    # The setting that lets a 16-bit parameter be rounded either way.
    stochastic: str | None = None


def without_placement(kind):
    """The constructor of a module that holds no tensors."""
    return lambda device=None, dtype=None, **settings: kind(**settings)


def near_one(make, shape):
    return make.uniform(*shape, low=0.5, high=1.5)


def mask(make):
    return make.uniform(*make.lead) < 0.7


def set_everywhere(module, name, value):
    owners = [part for part in module.modules() if name in vars(part)]
    assert owners, name
    for part in owners:
        setattr(part, name, value)
