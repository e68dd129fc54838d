"""The times of sums that `qinfer doctor` measured, kept in the user's cache, and the way that start-up takes from them.

They hold for one list of cards, one driver, one version of NCCL and one set of the user's own settings for it.
"""

import functools
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .driver import query_driver
from .hardware import Gpu
from .nccl import DEFAULT_WAY, WAYS, nccl_version, user_settings

# The hidden state of one token, 4096 wide, in 16 bits.
SMALL_SUM_BYTES = 8 << 10
# The request by which ways are compared.
PROMPT_TOKENS, ANSWER_TOKENS = 2048, 256
# NCCL's default is the best tested, so another way must beat it by more than the noise.
_MARGIN = 0.9
_DRIVER_BUILD = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True, slots=True)
class SumSpeed:
    small_seconds: float  # for one token's sum
    large_bytes_per_s: float  # the size of a large sum over its time

    @property
    def request_seconds(self) -> float:
        """The time that one block's sums add to a typical request."""
        return PROMPT_TOKENS * SMALL_SUM_BYTES / self.large_bytes_per_s + ANSWER_TOKENS * self.small_seconds


@dataclass(frozen=True, slots=True)
class MeasuredLinks:
    path: Path
    way: str  # the best
    speed: SumSpeed  # of that way
    default_speed: SumSpeed | None  # None if NCCL's default does not work


def best_way(speeds: Mapping[str, SumSpeed]) -> str:
    return min(speeds, key=lambda way: speeds[way].request_seconds * (_MARGIN if way == DEFAULT_WAY else 1))


def read_links(gpus: Sequence[Gpu]) -> MeasuredLinks | None:
    """Return what was measured between exactly these cards. A file that is stale or damaged counts as none."""
    if len(gpus) < 2 or not all(gpu.uuid for gpu in gpus):
        return None
    path = _path(gpus)
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
        stored = json.loads(path.read_bytes())
        speeds = {way: SumSpeed(**speed) for way, speed in stored["ways"].items() if way in WAYS}
        is_sound = all(math.isfinite(n) and n > 0 for speed in speeds.values() for n in asdict(speed).values())
        if is_sound and stored["software"] == _software():
            way = best_way(speeds)
            return MeasuredLinks(path, way, speeds[way], speeds.get(DEFAULT_WAY))
    return None


def write_links(gpus: Sequence[Gpu], speeds: Mapping[str, SumSpeed]) -> Path:
    path, ways = _path(gpus), {way: asdict(speed) for way, speed in speeds.items()}
    stored = {"cards": [gpu.name for gpu in gpus], "software": _software(), "ways": ways}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump(stored, file, indent=1)
    return Path(file.name).replace(path)


def forget_links(gpus: Sequence[Gpu]) -> None:
    with suppress(OSError):
        _path(gpus).unlink()


def _path(gpus: Sequence[Gpu]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 - it never raises
    key = json.dumps([[gpu.uuid for gpu in gpus], user_settings()])
    return cache / "qinfer" / f"links-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _software() -> dict[str, str]:
    return {"driver": _driver(), "nccl": ".".join(map(str, nccl_version()))}


@functools.cache
def _driver() -> str:
    # This also tells a driver that was patched for peer-to-peer from the stock one. WSL has no such file.
    with suppress(OSError):
        return _DRIVER_BUILD.read_text(errors="replace").partition("\n")[0]
    return query_driver().version
