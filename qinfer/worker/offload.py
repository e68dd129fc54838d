"""CPU offload: the embedding and experts stay in host memory, and offloaded layers visit the device for each step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels import Backend, ExpertSender, FusedWeight, Handover, load_backend

from ..loaders import RankWeights, load_weights
from ..model.host_experts import ExpertHost
from ..planning.host_experts import INNER_VECTORS, refuse_host_experts
from ..planning.ranks import Offload, RankPlan

_HOST = torch.device("cpu")
_SMALLEST_PIECE_BYTES = 1 << 20


class LayerOffloader:
    """Keeps offloaded layers in pinned host memory, and prefetches each into a device buffer (slot) before it runs.

    A layer's tensors are views of its slot, so kernels see fixed addresses. As soon as a layer has run, the next one
    for its slot is copied in on a separate stream, while other layers run.
    """

    def __init__(self, offload: Offload, device: torch.device) -> None:
        self._offload, self._device = offload, device
        self._slots: list[Tensor] = []
        self._turns = {layer: turn for turn, layer in enumerate(sorted(offload.layer_bytes))}
        self._stored: dict[int, list[Tensor]] = {}  # by turn
        self._unbound: list[tuple[int, Tensor, torch.Size, slice]] = []
        self._holders: list[int | None] = [None] * offload.slots
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and offload.slots else None
        self._arrivals = [torch.cuda.Event() for _ in self._holders] if self._stream else []

    @property
    def device_bytes(self) -> int:
        return sum(slot.nbytes for slot in self._slots)

    @property
    def host_bytes(self) -> int:
        return sum(piece.nbytes for pieces in self._stored.values() for piece in pieces)

    def adopt(self, layer: int, tensors: Sequence[Tensor]) -> None:
        """Move a loaded layer to the host. Its tensors are then valid only from `await_layer` to `release_layer`."""
        turn, end = self._turns[layer], 0
        whole = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device=_HOST)
        # Those whose size has the most factors of two come first, which aligns them all with no gaps.
        for tensor in sorted((each for each in tensors if each.nbytes), key=lambda each: -(each.nbytes & -each.nbytes)):
            place = slice(end, end := end + tensor.nbytes)
            whole[place] = tensor.view(-1).view(torch.uint8)
            self._unbound.append((turn, tensor, tensor.shape, place))
            tensor.set_(torch.UntypedStorage(0, device=tensor.device))
        pieces = whole.split_with_sizes(_piece_sizes(end))
        self._stored[turn] = [piece.pin_memory() if self._stream else piece for piece in pieces]

    def begin(self) -> None:
        """Allocate the slots and start prefetching.

        Doing so this late keeps loading from needing an extra layer's room.
        """
        if self._stream:
            torch.cuda.empty_cache()
        size = self._offload.slot_bytes
        self._slots = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in self._holders]
        for turn, tensor, shape, place in self._unbound:
            view = self._slots[turn % len(self._slots)][place].view(tensor.dtype).view(shape)
            tensor.set_(view.untyped_storage(), view.storage_offset(), shape, view.stride())
        self._unbound.clear()
        for turn in range(len(self._slots)):
            self._fetch(turn)

    def await_layer(self, layer: int) -> None:
        if self._stream and layer in self._turns:
            self._arrivals[self._turns[layer] % len(self._slots)].wait()

    def release_layer(self, layer: int) -> None:
        if layer in self._turns:
            following = self._turns[layer] + len(self._slots)
            self._fetch(following if following < len(self._turns) else following % len(self._slots))

    def _fetch(self, turn: int) -> None:
        place = turn % len(self._slots)
        if self._holders[place] == turn:
            return
        self._holders[place], start = turn, 0
        if self._stream:
            # The kernels that read the slot's last layer may not have run yet.
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for piece in self._stored[turn]:
                self._slots[place][start : (start := start + len(piece))].copy_(piece, non_blocking=True)
        if self._stream:
            self._arrivals[place].record(self._stream)


@dataclass(frozen=True, slots=True)
class LoadedWeights:
    """All of a rank's weights. The sizes are counted on the real tensors."""

    weights: RankWeights
    offloader: LayerOffloader
    expert_host: ExpertHost | None
    offloaded_bytes: int  # of `weights`

    @property
    def host_bytes(self) -> int:
        return self.offloaded_bytes + (self.expert_host.host_bytes if self.expert_host else 0)

    @property
    def device_bytes(self) -> int:
        buffers = self.offloader.device_bytes + (self.expert_host.sender.nbytes if self.expert_host else 0)
        return self.weights.nbytes - self.offloaded_bytes + buffers


def load_rank_weights(
    plan: RankPlan, backend: Backend, device: torch.device, on_progress: Callable[[int], None], threads: int = 1
) -> LoadedWeights:
    """Load a rank's weights. The offloaded layers pass through the device first, while it is still empty.

    `threads` is how many will compute any experts that stay in RAM.
    """
    offloader, offloaded = LayerOffloader(plan.offload, device), dict[str, FusedWeight]()
    for layer in plan.offload.layer_bytes:
        fused = load_weights(plan.slices.matrices_of(layer), backend, device, on_progress).matrices
        offloader.adopt(layer, [t for each in fused.values() for block in each.segments for t in block.matrix.tensors])
        offloaded |= fused
    offloader.begin()

    host_bytes = offloader.host_bytes
    if plan.offload.embedding_bytes:
        table = load_weights(
            plan.slices.matrices_of(*plan.model.lookup_tables), load_backend("torch"), _HOST, on_progress
        )
        offloaded, host_bytes = offloaded | table.matrices, host_bytes + table.nbytes
    experts: dict[str, FusedWeight] = {}
    # Each group gets one allocation, so that a run of its experts can be sent to the card in one copy.
    for slices in (each for layer in plan.offload.expert_bytes for each in plan.slices.experts_of(layer)):
        experts |= load_weights(slices, load_backend("cpu"), _HOST, on_progress).matrices
    offloaded, host_bytes = offloaded | experts, host_bytes + sum(each.nbytes for each in experts.values())
    resident = load_weights(plan.slices.without_matrices(offloaded), backend, device, on_progress)
    host = _expert_host(plan.offload, experts, resident.vectors, backend, device, threads) if experts else None
    return LoadedWeights(RankWeights(resident.matrices | offloaded, resident.vectors), offloader, host, host_bytes)


def _expert_host(
    offload: Offload,
    experts: Mapping[str, FusedWeight],
    vectors: Mapping[str, Tensor],
    backend: Backend,
    device: torch.device,
    threads: int,
) -> ExpertHost:
    buffers, prefixes = offload.expert_buffers, {f"{layer}." for layer in offload.expert_bytes}
    # Its memory must be pinned, so it comes before the experts, which may use up what can be.
    try:
        handover = Handover(buffers.handover_bytes, threads, device)
    except MemoryError:
        raise refuse_host_experts(f"the system will not pin {buffers.handover_bytes / 2**20:.0f} MiB of RAM") from None
    sender = ExpertSender(experts.values(), buffers.chunk_bytes, backend, device)
    inner = (key for prefix in prefixes for name in INNER_VECTORS if (key := prefix + name) in vectors)
    copies = {key: vectors[key].to(_HOST, copy=True) for key in inner}
    return ExpertHost(prefixes, buffers.most_tokens, handover, sender, copies)


def _piece_sizes(nbytes: int) -> list[int]:
    """Split a size into powers of two. PyTorch rounds pinned allocations up to one, which could double a layer."""
    powers = [1 << bit for bit in reversed(range(nbytes.bit_length())) if nbytes >> bit & 1]
    large = [power for power in powers if power >= _SMALLEST_PIECE_BYTES]
    return [*large, nbytes - sum(large)]
