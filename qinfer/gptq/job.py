"""The worker job that calibrates every layer in turn."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..loaders import CalibrationStore, embed
from ..probe.blocks import layer_inputs_of
from .fitter import Extras, LayerFitter, Streams


@dataclass(frozen=True, slots=True)
class Job:
    store: CalibrationStore
    windows: list[list[int]]
    device: torch.device
    first_layer: int
    resumable: bool

    def __call__(self, on_progress: Callable[[int], None]) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        store, layers = self.store, len(self.store.source.spec.layers)
        streams = Streams(*store.load_streams(self.first_layer)) if self.first_layer else self.embedded()
        extras = Extras(layer_inputs_of(store.source, torch.tensor(self.windows).flatten()))
        for layer in range(self.first_layer, layers):
            LayerFitter(store, layer, streams, len(self.windows[0]), self.device, on_progress, extras).fit()
            # Shared caches are not saved, so a resumed run must start before the first layer that fills one.
            if self.resumable and (layer + 1 == layers or not extras.caches):
                store.save_streams(layer + 1, streams if layer + 1 < layers else ())

    def embedded(self) -> Streams:
        embedded = embed(self.store.source, torch.tensor(self.windows).flatten())
        return Streams(embedded, embedded.clone())
