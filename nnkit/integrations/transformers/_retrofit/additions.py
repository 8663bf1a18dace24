"""The modules that a model gains. All are checked and built before the model changes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nnkit import _checks as check
from nnkit.integrations.transformers._part import change_class, has_foreign_forward
from nnkit.integrations.transformers._retrofit.decoder import Decoder
from nnkit.integrations.transformers._retrofit.layer import DecoderLayer, run_branch
from nnkit.integrations.transformers._retrofit.layouts import branches_of, decoder_layers
from nnkit.integrations.transformers._retrofit.mixin import subclass
from nnkit.integrations.transformers._retrofit.norms import is_like_llamas
from nnkit.modules.engram import Engram
from nnkit.modules.mhc import MHCBlock
from nnkit.modules.mhc_stack import MHCStack
from nnkit.modules.ngram_hash import NgramHash

# Each block shrinks the streams by about eps. Over many blocks, the default of 1e-6 would show in the logits.
_EPS = 1e-9


class Additions:
    def __init__(
        self,
        model: Any,
        *,
        streams: int | None,
        engram_layers: Sequence[int],
        vocab_size: int,
        table_size: int,
        max_ngram: int,
        heads: int,
        row_width: int,
        sparse: bool,
        token_map: Tensor | Sequence[int] | None = None,
    ) -> None:
        self.decoder, self.streams = model.base_model, streams
        self.layers: list[Any] = list(decoder_layers(self.decoder))
        self.branches = [branches_of(layer) for layer in self.layers]
        for module in (self.decoder, *self.layers):
            if has_foreign_forward(module):
                raise ValueError(f"model: expected the forward of {type(module).__name__}, got one set on the module")
        for index in engram_layers:
            check.integer("engram_layers", index, low=0, high=len(self.layers) - 1)
        if len(set(engram_layers)) != len(engram_layers):
            raise ValueError(f"engram_layers: expected distinct layers, got {engram_layers}")

        width = model.config.hidden_size
        ngrams: dict[str, Any] = {"max_ngram": max_ngram, "heads": heads}
        places = [{"device": next(layer.parameters()).device, "dtype": model.dtype} for layer in self.layers]

        # With init="identity" a block starts as x + branch(x), and an Engram as x.
        def stack(streams: int, place: dict[str, Any]) -> MHCStack:
            settings: dict[str, Any] = {"streams": streams, "eps": _EPS, "init": "identity", **place}
            return MHCStack(MHCBlock(run_branch, width, **settings) for _ in range(2))

        self.stacks = [None if streams is None else stack(streams, place) for place in places]
        self.hash: NgramHash | None = None
        self.engrams: dict[int, Engram] = {}
        if engram_layers:
            device = model.get_input_embeddings().weight.device
            # There is always a map, so that a loaded state cannot leave the wrong one in place.
            token_map = range(vocab_size) if token_map is None else token_map
            self.hash = NgramHash(
                vocab_size, table_size, layers=engram_layers, token_map=token_map, device=device, **ngrams
            )
            table: dict[str, Any] = {"row_width": row_width, "sparse": sparse, "streams": streams or 1, **ngrams}
            for index, num_rows in zip(engram_layers, self.hash.num_rows, strict=True):
                self.engrams[index] = Engram(width, num_rows, init="identity", **table, **places[index])

    def attach(self) -> None:
        for index, (layer, branches, stack) in enumerate(zip(self.layers, self.branches, self.stacks, strict=True)):
            layer._norms = {name: type(each) for name, each in layer.named_children() if is_like_llamas(type(each))}
            _extend(layer, DecoderLayer, engram=self.engrams.get(index), mhc=stack)
            layer._index, layer._branches, layer._streams = index, branches, self.streams
        _extend(self.decoder, Decoder, ngram_hash=self.hash)


def _extend(module: nn.Module, mixin: type, **children: nn.Module | None) -> None:
    original: type = type(module)
    change_class(module, subclass(mixin, original))
    for name, child in children.items():
        setattr(module, name, None if child is None else child.train(module.training))
