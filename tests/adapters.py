"""Random LoRA adapters for the tiny models, written by PEFT."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import oracle

WEIGHTS = "adapter_model.safetensors"
ALL_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STACKED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def write_adapter(base, folder, vocabulary=None, save_embedding_layers="auto", **settings):
    """Return the model that PEFT runs, with the adapter beside the base's float32 weights."""
    peft = pytest.importorskip("peft")
    model = oracle(base)
    torch.manual_seed(1)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.add_(0.07 * torch.randn_like(parameter))
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.requires_grad_(False).eval()


def edit(adapter, tensors=None, **settings):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    if tensors:
        save_file(tensors(load_file(adapter / WEIGHTS)), adapter / WEIGHTS)
