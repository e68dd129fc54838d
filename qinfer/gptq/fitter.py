"""Quantizes a layer's matrices in forward order, fitting each to the unquantized model's outputs.

Two residual streams pass through the model's own blocks: that of the unquantized model, and that of the model as
quantized so far. They wait in host memory, and go to the device a batch at a time.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qkernels import CODECS, CpuBackend, InputTransform, TorchBackend, why_no_cpu_backend

from ..loaders import BlockSpec, CalibrationStore, LinearSpec, MoeSpec, read_vector
from ..model.mlp import Mlp
from ..model.moe import MixtureOfExperts
from ..model.rank import Rank, StepContext
from ..model.sublayer import Sublayer, build_block
from ..probe.blocks import cache_for, step_for
from .moments import Moments
from .plain import quantize_plain
from .recording import Matrices, RecordingLinear, RecordingWeights
from .rotated import choose_factors, quantize_to_grid

_BATCH_TOKENS = 1024
# Host memory for the inputs of a block's last matrix, unless the two streams take more: then as much as they do.
_KEPT_BYTES = 1 << 30

# Whole windows, or the tokens that go to one expert.
Tokens = slice | Tensor


class Streams(NamedTuple):
    """The residual streams of the same tokens, in the unquantized model and in the quantized one."""

    exact: Tensor
    quantized: Tensor


@dataclass(frozen=True, slots=True)
class Extras:
    """What the layers of Gemma 4 E2B and E4B read besides the residual stream."""

    layer_inputs: Callable[[slice, int], Tensor] | None = None
    # The cache of each layer that later ones read, in host memory: by layer, stream and the first token of a batch.
    caches: dict[tuple[int, int, int], list[Tensor]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Side:
    """One block of one of the two models, with that model's stream."""

    number: int  # of its stream
    stream: Tensor
    sublayer: Sublayer
    linears: dict[str, RecordingLinear]
    forward: Callable[[Tensor, StepContext], Tensor]  # the block, or the part of it that is being fitted

    @property
    def mixture(self) -> MixtureOfExperts:
        assert isinstance(self.sublayer.block, MixtureOfExperts)
        return self.sublayer.block


class LayerFitter:
    def __init__(
        self,
        store: CalibrationStore,
        index: int,
        streams: Streams,
        window_tokens: int,
        device: torch.device,
        on_fitted: Callable[[int], None],
        extras: Extras | None = None,
    ) -> None:
        """`on_fitted` is given the number of weights in each matrix that is finished."""
        self._store, self._index, self._streams = store, index, streams
        self._device, self._on_fitted, self._extras = device, on_fitted, extras or Extras()
        backend = CpuBackend() if device.type == "cpu" and not why_no_cpu_backend() else TorchBackend()
        self._layer, self._rank = store.source.spec.layers[index], Rank(backend, device)
        self._rotates = CODECS[store.scheme.kind].is_rotated
        # The input factors that all experts share, by the name of their linear layer.
        self._shared_factors: dict[str, Tensor] = {}
        tokens, windows = len(streams.exact), max(_BATCH_TOKENS // window_tokens, 1)
        step = windows * window_tokens
        self._batches = [slice(start, min(start + step, tokens)) for start in range(0, tokens, step)]
        self._cache = cache_for(self._layer, windows, window_tokens, device)
        sizes = {batch.stop - batch.start for batch in self._batches}
        self._steps = {size: step_for(self._layer, size // window_tokens, window_tokens, device) for size in sizes}

    def fit(self) -> None:
        """Quantize and write the layer, and advance both streams through it."""
        self._store.begin_layer(self._index)
        for block in self._layer.blocks:
            if isinstance(block, MoeSpec):
                self._fit_experts(block)
            else:
                self._fit_block(block)
        if (scale := read_vector(self._store.source, self._index, "layer_scale")) is not None:
            for stream in self._streams:
                stream *= scale
        self._store.end_layer(self._index)

    def _fit_block(self, block: BlockSpec) -> None:
        sides, (*inner, last) = self._sides(block), block.linears
        for linear in (each for each in inner if each.quantizable):
            self._fit_inner(linear, None, sides, self._all_tokens())
        layers = self._store.source.spec.layers
        if block is self._layer.mixer and any(layer.mixer.cache_owner == self._index for layer in layers):
            for side, batch in itertools.product(sides, self._batches):
                self._input(last, side, batch)
                kept = [tensor.to("cpu", copy=True) for tensor in self._cache.tensors]
                self._extras.caches[self._index, side.number, batch.start] = kept
        if last.quantizable:
            self._fit_last(last, sides)
        else:
            for side, batch in itertools.product(sides, self._batches):
                side.stream[batch] += side.sublayer.finish(self._run(side, batch)).cpu()

    def _fit_experts(self, block: MoeSpec) -> None:
        """Fit each expert on the tokens that the quantized model routes to it, weighted by their routing weights."""
        whole = self._sides(block)
        shares = [
            torch.cat([side.mixture.routing(self._normalized(side, batch)).shares().cpu() for batch in self._batches])
            for side in whole
        ]
        totals = [torch.zeros_like(stream) for stream in self._streams]
        if self._rotates:
            self._share_factors(block, whole[1])

        def routed(own_shares: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            for tokens in filter(len, own_shares.nonzero().flatten().split(_BATCH_TOKENS)):
                yield tokens, own_shares[tokens].to(self._device)

        for expert in range(block.experts.count):
            matrices: Matrices = {}
            sides = [self._expert_side(block, side, expert, matrices) for side in whole]
            for linear in block.expert_linears:
                samples = ((tokens, share.square()) for tokens, share in routed(shares[1][:, expert]))
                self._fit_inner(linear, expert, sides, samples)
            for side, own_shares, total in zip(sides, shares, totals, strict=True):
                for tokens, share in routed(own_shares[:, expert]):
                    total[tokens] += (self._run(side, tokens) * share[:, None]).cpu()
        for linear in block.shared.linears if block.shared else ():
            self._fit_inner(linear, None, list(map(_shared_side, whole)), self._all_tokens())
        for (side, total), batch in itertools.product(zip(whole, totals, strict=True), self._batches):
            result = side.mixture.finish(self._normalized(side, batch), total[batch].to(self._device))
            side.stream[batch] += side.sublayer.finish(result).cpu()

    def _expert_side(self, block: MoeSpec, side: _Side, expert: int, matrices: Matrices) -> _Side:
        weights = RecordingWeights(self._store, self._index, expert, self._device, matrices)
        mlp = Mlp(block.expert, weights, self._rank)
        return replace(side, linears=weights.linears, forward=lambda x, step: mlp(side.mixture.expert_input(x)))

    def _share_factors(self, block: MoeSpec, side: _Side) -> None:
        """Choose the factors of the input that all experts read, from all tokens and all experts' weights."""
        linear, device = block.expert.linears[0], self._device
        inputs, weights = torch.zeros(2, linear.columns.size, device=device)
        for batch in self._batches:
            inputs += side.mixture.expert_input(self._normalized(side, batch)).square().sum(0)
        for expert in range(block.experts.count):
            weights += self._store.linear(self._index, linear.part_names, expert, device)[0].square().mean(0)
        self._shared_factors[linear.name] = choose_factors(inputs, weights / block.experts.count)

    def _all_tokens(self) -> Iterator[tuple[slice, None]]:
        return ((batch, None) for batch in self._batches)

    def _fit_inner(
        self,
        linear: LinearSpec,
        expert: int | None,
        sides: list[_Side],
        samples: Iterable[tuple[Tokens, Tensor | None]],
    ) -> None:
        """Fit a matrix to its own results in the unquantized model. A sample may have a weight for each token."""
        weights = sides[0].linears[linear.name].weight
        rows, columns = weights.shape
        # The input errors can be multiplied by the weights before or after the sum over tokens. Take the cheaper way.
        moments = Moments(columns, min(rows, columns), self._device)
        for tokens, token_weights in samples:
            exact, quantized = (self._input(linear, side, tokens) for side in sides)
            missing = exact - quantized
            moments.add(quantized, missing if columns <= rows else F.linear(missing, weights), token_weights)
        if columns <= rows:
            moments.shortfall = F.linear(moments.shortfall, weights)
        self._quantize(linear, expert, sides, moments)

    def _fit_last(self, linear: LinearSpec, sides: list[_Side]) -> None:
        """Fit the matrix that adds to the residual stream, so that it also corrects the stream's accumulated error."""
        exact_side, quantized_side = sides
        original, has_norm = exact_side.linears[linear.name], exact_side.sublayer.norm_after is not None
        rows, columns = original.weight.shape
        moments, kept_inputs = Moments(columns, rows, self._device), []
        kept_tokens = max(_KEPT_BYTES, 2 * exact_side.stream.nbytes) // (columns * torch.float32.itemsize)
        for batch in self._batches:
            exact, quantized = (self._input(linear, side, batch) for side in sides)
            exact_stream, quantized_stream = (side.stream[batch].to(self._device) for side in sides)
            target = F.linear(exact, original.weight)
            result = target if original.bias is None else target + original.bias
            next_exact = exact_stream + exact_side.sublayer.finish(result.clone())
            if not has_norm:  # behind a norm, the matrix cannot correct the stream directly
                target = target + (exact_stream - quantized_stream) / exact_side.sublayer.output_scale
            # The next norm divides by this. Unweighted, a few huge activations would be all that is fitted.
            sizes = (result if has_norm else next_exact).square().mean(1)
            moments.add(quantized, target, 1 / (sizes + self._store.source.spec.norm_eps))
            exact_side.stream[batch] = next_exact
            # Keeping it saves running the block again.
            kept_inputs.append(quantized.cpu() if batch.stop <= kept_tokens else None)
        # Taking the actual outputs off the sums is cheaper than computing them for each token.
        moments.shortfall.addmm_(moments.hessian(), original.weight.T, alpha=-1)
        self._quantize(linear, None, sides, moments)
        fitted = quantized_side.linears[linear.name]
        for batch, x in zip(self._batches, kept_inputs, strict=True):
            result = self._run(quantized_side, batch) if x is None else fitted(x.to(self._device))
            quantized_side.stream[batch] += quantized_side.sublayer.finish(result).cpu()

    def _quantize(self, linear: LinearSpec, expert: int | None, sides: list[_Side], moments: Moments) -> None:
        scheme, exact = self._store.scheme, sides[0].linears[linear.name].weight
        if self._rotates:
            factors = self._shared_factors.get(linear.name)
            if factors is None:
                factors = choose_factors(moments.hessian().diagonal(), exact.square().mean(0))
            factors = self._store.write_factors(self._index, linear, expert, factors)
            weight = quantize_to_grid(exact, moments, scheme.kind, factors)
            decoded = InputTransform(factors).restore(weight.decode(), exact.shape[1])
        else:
            weight = quantize_plain(exact, moments, scheme.kind, scheme.groups)
            decoded = weight.decode()
        self._store.write(self._index, linear.part_names, expert, weight)
        sides[1].linears[linear.name].weight = decoded
        self._on_fitted(exact.numel())

    def _sides(self, block: BlockSpec) -> list[_Side]:
        """Build the block twice, in the order of the streams. Both begin with the unquantized weights."""
        sides, matrices = [], Matrices()
        for number, stream in enumerate(self._streams):
            weights = RecordingWeights(self._store, self._index, None, self._device, matrices)
            built = build_block(block, self._layer.whole, weights, self._cache, self._rank)
            sides.append(_Side(number, stream, Sublayer(block, built, weights, self._rank), weights.linears, built))
        return sides

    def _input(self, linear: LinearSpec, side: _Side, tokens: Tokens) -> Tensor:
        return side.linears[linear.name].input_during(partial(self._run, side, tokens))

    def _normalized(self, side: _Side, tokens: Tokens) -> Tensor:
        return side.sublayer.normalize(side.stream[tokens].to(self._device))

    def _run(self, side: _Side, tokens: Tokens) -> Tensor:
        """Return the block's result for these tokens."""
        x, owner = self._normalized(side, tokens), self._layer.mixer.cache_owner
        # An expert's tokens are not whole windows, but experts ignore the step context, so any will do.
        step = self._steps.get(len(x), self._steps[self._batches[0].stop])
        if isinstance(tokens, slice):
            if inputs := self._extras.layer_inputs:
                step.layer_input = lambda layer: inputs(tokens, layer).to(self._device)
            if owner is not None:
                kept = self._extras.caches[owner, side.number, tokens.start]
                for tensor, values in zip(self._cache.tensors, kept, strict=True):
                    tensor.copy_(values)
        return side.forward(x, step)


def _shared_side(side: _Side) -> _Side:
    return replace(side, forward=lambda x, step: side.mixture.shared(x))
