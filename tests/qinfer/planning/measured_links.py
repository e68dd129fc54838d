"""Two cards of an imagined machine, for tests of what `qinfer doctor` stores about their link."""

import os
from dataclasses import replace

import torch

from qinfer.config.options import parse_options
from qinfer.planning import link_cache, nccl
from qinfer.planning.cards import parse_gpus
from qinfer.planning.hardware import Machine
from qinfer.planning.link_cache import SumSpeed
from qinfer.planning.placement import place

CARDS = tuple(replace(gpu, uuid=f"card-{index}") for index, gpu in enumerate(parse_gpus("2x3090")))
# As published for two RTX 5070 Ti.
THROUGH_HOST, COPY_ENGINE = SumSpeed(39e-6, 1.9e9), SumSpeed(81e-6, 12.5e9)


def isolate(monkeypatch, folder):
    """Hide this machine's cache, driver, NCCL and settings."""
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setattr(nccl, "_SYSTEM_FILE", str(folder / "system.conf"))
    monkeypatch.setattr(nccl, "nccl_version", lambda: (2, 28, 9))
    monkeypatch.setattr(link_cache, "_driver", lambda: "580")


def placed(machine=None, **settings):
    options = parse_options("", **settings or {"tensor_parallel_size": 2})
    return place(options, [machine or Machine(CARDS)], torch.bfloat16)
