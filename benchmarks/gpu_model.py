"""The whole-model row of `benchmarks.gpu`: one sequence decodes through a model of random weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .contenders import Contender

_PROMPT_TOKENS = 8


def write_model(config: Mapping[str, Any], folder: Path, device: torch.device) -> None:
    """A file for each layer, so that no more than one is held. Any values take as long as trained ones."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    LlamaConfig(**config).save_pretrained(folder)
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(LlamaConfig(**config)).named_parameters())
    files = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'tables'}.safetensors" for name in parameters}
    for file in set(files.values()):
        own = {name: torch.empty_like(parameters[name], device=device) for name in files if files[name] == file}
        tensors = {name: each.normal_(1 if "norm" in name else 0, 0.02).cpu() for name, each in own.items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def decode_speed(contender: Contender, folder: Path, tokens: int) -> tuple[float, int]:
    """Return tokens a second on the caller's clock, and the bytes of the weights."""
    contender.import_libraries()
    with contender.load(folder, _PROMPT_TOKENS + tokens + 1) as loaded:
        loaded.generate(list(range(_PROMPT_TOKENS)), 2)  # a warm-up
        times = loaded.generate(list(range(_PROMPT_TOKENS)), tokens + 1)
        return tokens / (times[-1] - times[0]), sum(loaded.weight_bytes)
