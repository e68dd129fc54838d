"""The whole-model row of `benchmarks.gpu`: one sequence decodes through a model of random weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .contenders import Contender
from .models import write_random_weights

_PROMPT_TOKENS = 8


def write_model(config: Mapping[str, Any], folder: Path, device: torch.device) -> None:
    from transformers import LlamaConfig

    LlamaConfig(**config).save_pretrained(folder)
    write_random_weights(folder, device)


def decode_speed(contender: Contender, folder: Path, tokens: int) -> tuple[float, int]:
    """Return tokens a second on the caller's clock, and the bytes of the weights."""
    contender.import_libraries()
    with contender.load(folder, _PROMPT_TOKENS + tokens + 1) as loaded:
        loaded.generate(list(range(_PROMPT_TOKENS)), 2)  # a warm-up
        times = loaded.generate(list(range(_PROMPT_TOKENS)), tokens + 1)
        return tokens / (times[-1] - times[0]), sum(loaded.weight_bytes)
