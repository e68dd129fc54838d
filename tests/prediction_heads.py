"""Tiny checkpoints with a prediction head, and that head's arithmetic on transformers' own decoder layers."""

import copy
import json

import torch
import torch.nn.functional as F

from tests.models import edited_copy, oracle, stored_tensors

QWEN = "mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"


def with_head(source, target):
    """Return a copy of a model that has a head, and the head in PyTorch. Its layer is the last one with 1.25 times the
    weights, so that reading the wrong one shows."""
    config = json.loads((source / "config.json").read_bytes())
    config = config.get("text_config", config)
    count, width, is_qwen = config["num_hidden_layers"], config["hidden_size"], "qwen" in config["model_type"]
    others = [f"model.layers.{count}.{name}" for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm")]
    layer, *ends = QWEN if is_qwen else others
    generator = torch.Generator().manual_seed(1)
    values = [0.3 * torch.randn(width, generator=generator) + (not is_qwen) for _ in ends]
    values[2] = torch.randn(width, 2 * width, generator=generator) / width**0.5
    added = {f"{name}.weight": value for name, value in zip(ends, values, strict=True)}
    for name, tensor in stored_tensors(source).items():
        if (rest := name.partition(f"layers.{count - 1}.")[2]) and "visual" not in name:
            added[layer + rest] = 1.25 * tensor.float()
    return edited_copy(source, target, tensors=lambda stored: stored.update(added)), Head(source, values, is_qwen)


class Head:
    def __init__(self, folder, values, is_qwen):
        self._model, self._offset = oracle(folder), float(is_qwen)
        self._embedding_norm, self._state_norm, self._projection, final_norm = values
        self._decoder = self._model.get_decoder()
        self._own = own = copy.deepcopy(self._decoder)
        own.layers, own.config.num_hidden_layers = own.layers[-1:], 1
        if is_qwen:
            own.config.layer_types = ["full_attention"]
        for tensor in own.layers.state_dict().values():
            tensor.mul_(1.25)
        own.norm.weight.copy_(final_norm)

    def draft(self, token_ids, count):
        """Each token comes from a whole pass, so that no cache is involved."""
        tokens = list(token_ids)
        states = self._decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for _ in range(count):
            embedded = self._decoder.embed_tokens(torch.tensor([tokens[1:]]))
            joined = torch.cat([self._norm(embedded, self._embedding_norm), self._norm(states, self._state_norm)], -1)
            last = self._own(inputs_embeds=F.linear(joined, self._projection), use_cache=False).last_hidden_state[
                :, -1:
            ]
            tokens.append(int(self._model.lm_head(last).argmax()))
            states = torch.cat([states, last], 1)
        return tokens[len(token_ids) :]

    def _norm(self, x, weight):
        return F.rms_norm(x, weight.shape, weight + self._offset, self._decoder.config.rms_norm_eps)
