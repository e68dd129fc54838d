"""What a transfer between cards costs: as measured on this machine, or else estimated from the kind of card."""

import math
from dataclasses import dataclass
from typing import Literal

from .card_table import PeerLink
from .cards import link_bytes_per_s, peer_link
from .link_cache import SMALL_SUM_BYTES, SumSpeed
from .placement import Placement

LinkSource = Literal["measured"] | PeerLink

# Between two cards. NCCL through host memory, as published for two RTX 5070 Ti (SGLang's pull request 39605).
_THROUGH_HOST = SumSpeed(39e-6, 1.9e9)
# Rounded from users' reports of nccl-tests: 6 µs on H100s and 200 GB/s on A100s; 20 GB/s over PCIe 4.0 x16.
_OVER_NVLINK, _PCIE_SHARE = SumSpeed(8e-6, 200e9), 0.65
# An assumption, between the other two.
_PCIE_SECONDS = 15e-6


@dataclass(frozen=True, slots=True)
class LinkCost:
    source: LinkSource
    speed: SumSpeed
    ranks: int = 2  # that `speed` is for

    def speed_over(self, ranks: int) -> SumSpeed:
        """Scale the speed to another number of ranks. The latency is taken to grow with its logarithm."""
        return SumSpeed(
            self.speed.small_seconds * math.log2(ranks) / math.log2(self.ranks),
            self.speed.large_bytes_per_s * _ring_share(self.ranks) / _ring_share(ranks),
        )

    def sum_seconds(self, nbytes: int, ranks: int) -> float:
        speed = self.speed_over(ranks)
        return speed.small_seconds + max(nbytes - SMALL_SUM_BYTES, 0) / speed.large_bytes_per_s

    def send_seconds(self, nbytes: int) -> float:
        """Return the time of a send. A sum between two cards moves as many bytes each way."""
        return self.sum_seconds(nbytes, 2)


def link_cost(placement: Placement) -> LinkCost | None:
    """Return the cost of the slowest link, or None unless there are several ranks with a card each."""
    gpus = placement.gpus
    if len(gpus) < 2 or not placement.uses_nccl:
        return None
    if links := placement.links:
        speed = links.speed if placement.nccl_settings else links.default_speed or links.speed
        return LinkCost("measured", speed, len(gpus))
    kinds = set(map(peer_link, gpus))
    # Cards of different models seldom reach each other directly.
    if "host" in kinds or len({gpu.name for gpu in gpus}) > 1:
        return LinkCost("host", _THROUGH_HOST)
    if kinds == {"nvlink"}:
        return LinkCost("nvlink", _OVER_NVLINK)
    return LinkCost("pcie", SumSpeed(_PCIE_SECONDS, _PCIE_SHARE * link_bytes_per_s(gpus[0])))


def _ring_share(ranks: int) -> float:
    """Return the bytes that each rank of a ring sends for each byte of a sum."""
    return 2 * (ranks - 1) / ranks
