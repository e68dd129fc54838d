"""Checks and times the sums between ranks in each of NCCL's ways, and keeps the times for start-up and the plan."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..config.options import GIB
from ..loaders import QinferError
from ..planning.link_cache import ANSWER_TOKENS, PROMPT_TOKENS, SumSpeed, best_way, forget_links, write_links
from ..planning.nccl import DEFAULT_WAY, WAYS, rival_ways, spelled_settings, user_settings
from ..planning.placement import Placement
from . import probes
from .finding import Finding

_TOPIC = "All-reduce"
_LEAST_SHARED_MEMORY_BYTES = GIB // 2
# A way that loses overall is still worth naming if it is this much quicker for one kind of work.
_NOTABLE_GAIN = 1.5


def examine_sums(placement: Placement, has_peers: bool) -> Iterator[Finding]:
    ranks, own = len(placement.rank_devices), user_settings() if placement.on_gpu else {}
    between = f"between {ranks} {'GPUs' if placement.on_gpu else 'CPU ranks'}"
    between += f" with your {spelled_settings(own)}" * bool(own)
    try:
        speeds = {DEFAULT_WAY: time_way(placement, DEFAULT_WAY)}
    except (QinferError, OSError) as error:
        yield from _cure(placement, f"failed {between}: {error}")
        return
    yield Finding(_TOPIC, f"{describe_speed(speeds[DEFAULT_WAY])}, {between}")
    if not placement.on_gpu:
        return
    for way in () if own else rival_ways(has_peers):
        try:
            speeds[way] = time_way(placement, way)
        except (QinferError, OSError) as error:
            # It is no fault: nothing needs this way, and some are known to hang.
            yield Finding(_TOPIC, f"{_named(way)} does not work here: {error}")
        else:
            yield Finding(_TOPIC, f"{describe_speed(speeds[way])}, with {_named(way)}")
    yield _keep(placement, speeds)


def time_way(placement: Placement, way: str) -> SumSpeed:
    """Check and time one way, in new processes. Raise if it hangs or gives a wrong sum."""
    placement = replace(placement, links=None)
    with tempfile.TemporaryDirectory(prefix="qinfer-") as folder:
        ranks = range(len(placement.rank_devices))
        works = [partial(probes.probe_all_reduce, placement, rank, Path(folder, "store"), WAYS[way]) for rank in ranks]
        speeds: list[SumSpeed] = probes.run(works, placement, probes.LINK_PATIENCE_S)
    return SumSpeed(max(each.small_seconds for each in speeds), min(each.large_bytes_per_s for each in speeds))


def describe_speed(speed: SumSpeed) -> str:
    return f"{speed.small_seconds * 1e6:.0f} µs for one token and {speed.large_bytes_per_s / 1e9:.1f} GB/s for a prompt"


def _named(way: str) -> str:
    return f"{way} ({spelled_settings(WAYS[way])})" if WAYS[way] else way


def _keep(placement: Placement, speeds: Mapping[str, SumSpeed]) -> Finding:
    try:
        path = write_links(placement.gpus, speeds)
    except OSError as error:
        return Finding(_TOPIC, f"the times cannot be kept: {error}", "Set XDG_CACHE_HOME to a folder that you own.")
    if user_settings():
        return Finding(_TOPIC, f"your settings stay as they are, and the plan will use their times, kept in {path}")
    best = best_way(speeds)
    text = f"--tp {len(placement.gpus)} will use {_named(best)}"
    text += f", the best for a prompt of {PROMPT_TOKENS} tokens and an answer of {ANSWER_TOKENS}" * (len(speeds) > 1)
    return Finding(_TOPIC, f"{text}. The times are kept in {path}", " ".join(_trade_offs(speeds, speeds[best])))


def _trade_offs(speeds: Mapping[str, SumSpeed], best: SumSpeed) -> Iterator[str]:
    gains = {
        "long prompts": {way: each.large_bytes_per_s / best.large_bytes_per_s for way, each in speeds.items()},
        "long answers": {way: best.small_seconds / each.small_seconds for way, each in speeds.items()},
    }
    for work, by_way in gains.items():
        if by_way[way := max(by_way, key=by_way.__getitem__)] >= _NOTABLE_GAIN:
            action = f"set {spelled_settings(WAYS[way])}" if WAYS[way] else "delete that file"
            yield f"For {work}, {action}: their sums are {by_way[way]:.1f} times as quick."


def _cure(placement: Placement, fault: str) -> Iterator[Finding]:
    """Try without CUDA graphs, and then with one more of NCCL's transports disabled each time."""
    if not placement.on_gpu:
        yield Finding(_TOPIC, fault, "Ranks meet on the loopback interface. Allow that, or use --tp 1.", is_fault=True)
        return
    forget_links(placement.gpus)
    cure = "Try fewer cards with CUDA_VISIBLE_DEVICES. NCCL_DEBUG=INFO with QINFER_DEBUG=1 shows NCCL's own account."
    speeds = {}
    for way in (DEFAULT_WAY, "no peer-to-peer", "sockets"):
        with suppress(QinferError, OSError):
            speeds[way] = time_way(replace(placement, replays=way != DEFAULT_WAY), way)
            setting = f"Set {spelled_settings(WAYS[way])}" if WAYS[way] else "Use --enforce-eager"
            cure = f"{setting}: with that it works, at {describe_speed(speeds[way])}."
            break
    with suppress(OSError):
        if shutil.disk_usage("/dev/shm").free < _LEAST_SHARED_MEMORY_BYTES:
            cure += " /dev/shm is small for NCCL: in Docker, add --shm-size 1g."
    yield Finding(_TOPIC, fault, cure, is_fault=True)
    if speeds and DEFAULT_WAY not in speeds and not user_settings():
        yield _keep(placement, speeds)
