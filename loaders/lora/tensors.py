"""Sorts an adapter's tensors by the module that they belong to."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable

from ..checkpoint import usual_name
from ..stored import FLOATS, StoredTensor

OTHER_BASE = "Check that the adapter was made for this model."

# What each ending of a name stands for. The first that fits counts.
_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "added_bias",
    "lora_embedding_A": "table_a",
    "lora_embedding_B": "table_b",
    "lora_magnitude_vector": "magnitudes",
    "lora_magnitude_vector.weight": "magnitudes",
    "token_adapter.trainable_tokens_delta": "tokens",
    # The weight under a wrapper, which PEFT saves for a table that may have been resized.
    "token_adapter.base_layer.weight": "original",
    "base_layer.weight": "original",
    "original_module.weight": "original",
    "base_layer.bias": "bias",
    "original_module.bias": "original_bias",
    "modules_to_save.weight": "weight",
    "modules_to_save.bias": "bias",
}
# PEFT's prefix, which is repeated if a trainer wrapped the model again, and those of torch.compile and DDP.
_WRAPPERS = re.compile(r"^((base_model\.model|_orig_mod|module)\.)+")
# The parts of a model that read images or sound. qinfer does not run them.
_OTHER_SENSES = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector)\.")

# A module's tensors by their roles. One that is saved as it is in the model has the last word of its name as its role.
Roles = dict[str, StoredTensor]


def by_module(tensors: Iterable[StoredTensor]) -> dict[str, Roles]:
    """The modules keep the adapter's own spelling, which its patterns are written for."""
    modules, unused = defaultdict[str, Roles](dict), []
    for tensor in tensors:
        # A state dict that was saved without PEFT's help still has the adapter's name in it.
        name = re.sub(r"\.default(?=\.|$)", "", _WRAPPERS.sub("", tensor.name))
        if _OTHER_SENSES.match(usual_name(name)):
            unused.append(tensor)
            continue
        ending = next((each for each in _ROLES if name.endswith(f".{each}")), name.rpartition(".")[2])
        roles, role = modules[name.removesuffix(f".{ending}")], _ROLES.get(ending, ending)
        if role in roles and ending.startswith("lora_"):
            raise tensor.error(f"has the same place as {roles[role].name}", "Save one adapter at a time.")
        roles[role] = tensor.expect(FLOATS)
    if unused and not modules:
        raise unused[0].error("is for images or sound, as all of the adapter is", "qinfer reads only text.")
    if unused:
        logging.getLogger("qinfer").warning(f"{len(unused)} of the adapter's tensors are for images or sound: unused.")
    return dict(modules)
