"""The model to measure: a real checkpoint, or random weights in the shape of a config."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from qinfer.loaders import find_model


@contextmanager
def model_folder(model: str) -> Iterator[Path]:
    source = find_model(model)
    source.download_tokenizer()
    source.download_weights()
    if any(source.folder.glob("*.safetensors")):
        yield source.folder
        return
    with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as folder:
        shutil.copy(source.folder / "config.json", folder)
        _write_random_weights(Path(folder))
        yield Path(folder)


def _write_random_weights(folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    tensors = {
        name: torch.empty_like(parameter, device="cpu").normal_(1 if "norm" in name else 0, 0.02)
        for name, parameter in skeleton.named_parameters()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
