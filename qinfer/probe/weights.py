"""Linear layers that read their weights from the checkpoint a band at a time, and measure them and their input."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..loaders import LinearSpec, StoredMatrix, StoredModel, read_bias
from ..model.weights import Linear
from .blocks import FloatWeights

# Each holds a band, so this bounds the memory.
_MOST_THREADS = 16
# PyTorch's thread count belongs to the process, and two probes at once could not both restore it.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True, slots=True)
class Energies:
    """The mean square of each column's input, and of its weights."""

    inputs: Tensor
    weights: Tensor


class BandReader:
    """Works on several bands at once, each on one thread.

    The threads never wait for one another, as PyTorch's own would after every operation, and the number of threads
    does not change the order of any sum.
    """

    def __init__(self, threads: Executor, on_read: Callable[[int], None]) -> None:
        self._threads, self._on_read = threads, on_read

    def measure(self, pieces: Iterable[tuple[StoredMatrix, range]], x: Tensor) -> tuple[Tensor, Tensor]:
        """Return x @ W.T for these rows of these matrices, and the mean square of each column of W."""

        def work(band: tuple[StoredMatrix, range]) -> tuple[Tensor, Tensor]:
            values = band[0].read_unsorted(band[1], x.device).decode()
            return values @ x.T, values.square_().sum(0)

        bands = [(matrix, band) for matrix, rows in pieces for band in matrix.bands(rows)]
        results, total = [], x.new_zeros(x.shape[1])
        for result, energy in self._threads.map(work, bands):
            results.append(result)
            total += energy
            self._on_read(len(result) * len(energy))
        return torch.cat(results).T.contiguous(), total / sum(map(len, results))


@contextmanager
def band_reader(on_read: Callable[[int], None]) -> Iterator[BandReader]:
    with _ONE_AT_A_TIME:
        count = torch.get_num_threads()
        torch.set_num_threads(1)
        threads = ThreadPoolExecutor(min(count, _MOST_THREADS), "qinfer-probe", torch.set_num_threads, (1,))
        try:
            yield BandReader(threads, on_read)
        finally:
            threads.shutdown(cancel_futures=True)
            torch.set_num_threads(count)


class ProbedWeights(FloatWeights):
    """The weights of one layer, or of one of its experts. `energies` gets an entry for each linear layer that runs."""

    def __init__(self, model: StoredModel, layer: int, expert: int | None, reader: BandReader) -> None:
        super().__init__(model, layer, expert, torch.device("cpu"))
        self._reader = reader
        self.energies: dict[str, Energies] = {}

    def linear(self, spec: LinearSpec) -> Linear:
        return lambda x: self._multiply(spec, x)

    def fused_linear(self, spec: LinearSpec) -> tuple[Linear, None]:
        return self.linear(spec), None

    def _multiply(self, spec: LinearSpec, x: Tensor) -> Tensor:
        parts = (self._model.part(self._layer, part, self._expert) for part in spec.part_names)
        result, energy = self._reader.measure(((part.matrix, part.rows) for part in parts), x)
        self.energies[spec.name] = Energies(x.square().mean(0), energy)
        bias = read_bias(self._model, self._layer, spec.part_names, self._expert)
        return result if bias is None else result.add_(bias)
