"""Runs the probe. It runs once, on the CPU and without shards, so its result is the same for any ranks and cards."""

import math
import random
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from qkernels import CODECS, Norm, TorchBackend

from ..executor.torchrun import Rendezvous
from ..loaders import MoeSpec, StoredModel, StoredTensor, WeightTypes, embed, read_norm, read_vector
from ..model.mlp import Mlp
from ..model.rank import Rank
from ..model.sublayer import Sublayer, build_block, build_mixture
from ..planning.ranks import Cache
from ..text.tokenizer import Tokenizer
from ..utils.progress import progress_bar
from .blocks import cache_for, layer_inputs_of, step_for
from .factors import input_factors
from .weights import BandReader, ProbedWeights, band_reader

# A little of each kind of text. Half as much again gains nothing that we can measure.
_TEXT = """The river had risen by Tuesday, so Dr. Okafor moved the clinic to a school (founded in 1887). \
"Why wasn't anyone warned?" she asked. Plants turn light into sugar, and prices rose 4.5%.

def mean(values):
    return sum(values) / len(values)

Il pleut. 今天很好。 I'm sorry, but you should check the map before we leave!"""
_MOST_TOKENS = 96
_CPU = torch.device("cpu")

Factors = Iterator[tuple[StoredTensor, Tensor]]


def probed(model: StoredModel, types: WeightTypes, rendezvous: Rendezvous | None = None) -> StoredModel:
    """Return the model with the input factors that these types need, which may be none."""
    if model.spec.format or not types.rotates:
        return model
    measure = partial(_measure, model, types)
    return model.with_factors(rendezvous.shared_from_rank_zero(measure) if rendezvous else measure())


def _measure(model: StoredModel, types: WeightTypes) -> dict[str, Tensor]:
    layers = model.spec.layers
    total = sum(math.prod(layer.shapes[part]) for layer in layers for part, _ in layer.quantizable_parts())
    # This is the caller's process, whose default device, default type and autocast must not change the weights.
    with (
        progress_bar("Probing", total, logged=True) as advance,
        band_reader(advance) as reader,
        torch.autocast("cpu", enabled=False),
    ):
        return {stored.name: factors for stored, factors in _Probe(model, reader).run(types)}


def _token_ids(model: StoredModel) -> list[int]:
    """Return the text's tokens, or random ones for a model without a tokenizer, which do nearly as well."""
    spec, tokenizer, generator = model.spec, Tokenizer.of(model.tokenizer_folder), random.Random(0)
    token_ids = [token for token in tokenizer.encode(_TEXT) if token < spec.vocab_size] if tokenizer else []
    token_ids = token_ids or [int(generator.random() * spec.vocab_size) for _ in range(_MOST_TOKENS)]
    return token_ids[: min(_MOST_TOKENS, spec.max_context)]


class _Probe:
    """The first token counts like any other: its activations are huge in columns that are otherwise quiet."""

    def __init__(self, model: StoredModel, reader: BandReader) -> None:
        self._model, self._reader, self._rank = model, reader, Rank(TorchBackend(), _CPU)
        token_ids = torch.tensor(_token_ids(model), device=_CPU)
        self._hidden, self._layer_inputs = embed(model, token_ids), layer_inputs_of(model, token_ids)
        self._shared_caches: dict[int | None, Cache] = {}

    def run(self, types: WeightTypes) -> Factors:
        for index in range(len(self._model.spec.layers)):
            yield from self._layer(index)
        yield from self._tables(types)

    def _layer(self, index: int) -> Factors:
        model, layer, tokens = self._model, self._model.spec.layers[index], len(self._hidden)
        cache = self._shared_caches.get(layer.mixer.cache_owner) or cache_for(layer, 1, tokens, _CPU)
        if any(other.mixer.cache_owner == index for other in model.spec.layers):
            self._shared_caches[index] = cache
        step = step_for(layer, 1, tokens, _CPU)
        step.layer_input = self._layer_inputs and partial(self._layer_inputs, slice(None))
        for block in layer.blocks:
            own, experts = ProbedWeights(model, index, None, self._reader), []
            if isinstance(block, MoeSpec):
                experts = [ProbedWeights(model, index, at, self._reader) for at in range(block.experts.count)]
                self._hidden += self._mixture(block, own, experts)
            else:
                built = build_block(block, layer.whole, own, cache, self._rank)
                self._hidden += Sublayer(block, built, own, self._rank)(self._hidden, None, step)

            for linear in (each for each in block.linears if each.quantizable):
                energies = [source.energies[linear.name] for source in (experts if linear.per_expert else [own])]
                if linear.has_input_per_expert:
                    factors = torch.cat([input_factors(each.inputs, each.weights) for each in energies])
                else:
                    factors = input_factors(energies[0].inputs, torch.stack([e.weights for e in energies]).mean(0))
                yield model.factors(index, linear), factors
        if (scale := read_vector(model, index, "layer_scale")) is not None:
            self._hidden *= scale

    def _mixture(self, block: MoeSpec, own: ProbedWeights, experts: list[ProbedWeights]) -> Tensor:
        """Return the block's update. Every expert gets every token, since few tokens would leave most with none."""
        mixture = build_mixture(block, own, self._rank)
        sublayer = Sublayer(block, mixture, own, self._rank)
        x = sublayer.normalize(self._hidden)
        expert_input, total = mixture.expert_input(x), torch.zeros_like(x)
        for weights, share in zip(experts, mixture.routing(x).shares().T, strict=True):
            total += Mlp(block.expert, weights, self._rank)(expert_input) * share[:, None]
        return sublayer.finish(mixture.finish(x, total))

    def _tables(self, types: WeightTypes) -> Factors:
        model, weight = self._model, read_norm(self._model, None, "final_norm")
        assert weight is not None
        last = Norm(weight, model.spec.norm_eps).apply(self._hidden).square().mean(0)
        # An embedding that is not the head has no input, and its columns count alike.
        tables = [(model.head or model.embedding, types.head, last)]
        for table in filter(None, [model.head and model.embedding, model.layer_table]):
            tables.append((table, types.embedding, last.new_ones(table.module.columns)))
        for table, kind, inputs in tables:
            if CODECS[kind].is_rotated and table.layout.kind == "dense":
                _, weights = self._reader.measure([(table, range(table.layout.rows))], inputs[None][:0])
                yield model.table_factors(table), input_factors(inputs, weights)
