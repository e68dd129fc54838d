"""Tiny random models with awkward shapes, written by transformers, and the oracles that qinfer is held against."""

import json
import shutil

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from qkernels import NF4_LEVELS
from tests.newer_models import NEWER_MODELS

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 20 for index in range(36)],
    "long_factor": [1.0 + index for index in range(36)],
}
COMMON = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SMALL = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
}
GEMMA = SMALL | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 16}

# name: (model type, stored type, settings)
MODELS = {
    # SmolLM2's heads, a tied head, and an odd vocabulary that is larger than the tokenizer's.
    "llama": (
        "llama",
        torch.bfloat16,
        {"hidden_size": 576, "intermediate_size": 448, "num_attention_heads": 9, "num_key_value_heads": 3}
        | {"vocab_size": 331, "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    ),
    # Head size 80, biases, several files, and no width that is a multiple of 64.
    "llama-ragged": (
        "llama",
        torch.float32,
        {"hidden_size": 120, "intermediate_size": 100, "num_attention_heads": 3, "num_key_value_heads": 1}
        | {"head_dim": 80, "vocab_size": 21, "attention_bias": True, "mlp_bias": True},
    ),
    # Fused tensors, head size 96, partial LongRoPE that switches after 48 tokens, and a sliding window.
    "phi3": (
        "phi3",
        torch.float16,
        {"hidden_size": 384, "intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"vocab_size": 301, "original_max_position_embeddings": 48, "sliding_window": 40}
        | {"rope_parameters": LONGROPE},
    ),
    "mistral": ("mistral", torch.float16, SMALL | {"sliding_window": 20}),
    # Biases on queries, keys and values, and a window in the second layer only.
    "qwen2": (
        "qwen2",
        torch.float16,
        SMALL | {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
    ),
    # A head size that is not the width over the heads.
    "qwen3": ("qwen3", torch.bfloat16, SMALL | {"head_dim": 40, "attention_bias": True, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", torch.float16, SMALL | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    # Its first layer has a plain MLP.
    "qwen3_moe": (
        "qwen3_moe",
        torch.bfloat16,
        SMALL
        | {"head_dim": 32, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
        | {"mlp_only_layers": [0], "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 33},
    ),
    # Caps low enough to matter.
    "gemma2": ("gemma2", torch.float32, GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        torch.float32,
        GEMMA | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]},
    ),
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_model(name, folder):
    """`name` is one of MODELS or NEWER_MODELS, or an entry like theirs."""
    model_type, dtype, settings = (MODELS | NEWER_MODELS)[name] if isinstance(name, str) else name
    torch.manual_seed(0)
    text = settings.get("text_config")
    settings = settings | {"text_config": COMMON | text} if text else COMMON | settings
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = _class_for(config).from_config(config)
    # Far from the usual initialization, so that attention is sharp and every norm and bias matters.
    for parameter_name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            parameter.data.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
        elif parameter_name.endswith("A_log"):  # a slow decay, or a lost state would not show
            parameter.data.normal_(-3, 0.5)
        else:
            parameter.data.normal_(1 if "norm" in parameter_name or parameter_name.endswith("scale") else 0, 0.2)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("layer_scalar", "correction_bias")):
            buffer.add_(0.2 * torch.randn_like(buffer))
    model.to(dtype).save_pretrained(folder, max_shard_size="300KB" if name == "llama-ragged" else "1GB")
    if name == "llama":
        byte_level_tokenizer().save_pretrained(folder)


def _class_for(config):
    reads_images = hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if reads_images else transformers.AutoModelForCausalLM


def byte_level_tokenizer():
    """Most tokens are single bytes, so characters beyond ASCII span several."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(["the quick brown fox jumps over the lazy dog, café 日本語"] * 3, trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def prompt_ids(folder, length, seed=0):
    config = json.loads((folder / "config.json").read_bytes())
    vocab_size = config.get("text_config", config)["vocab_size"]
    return torch.randint(vocab_size, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def fp8_round_trip(weight):
    scales = weight.float().abs().amax(-1, keepdim=True) / 448
    return (weight.float() / scales).to(torch.float8_e4m3fn).float() * scales


def nf4_round_trip(weight):
    """The values that bitsandbytes gives, which need not be installed. test_weights.py compares the two."""
    levels = torch.tensor(NF4_LEVELS)
    blocks = torch.nn.functional.pad(weight.float().flatten(), (0, -weight.numel() % 64)).view(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    scaled = blocks * (1 / scales)
    codes = sum((scaled > edge).byte() for edge in (levels[:-1] + levels[1:]) / 2)
    return (levels[codes.long()] * scales).flatten()[: weight.numel()].view(weight.shape)


ROUND_TRIPS = {None: lambda weight: weight.float(), "fp8": fp8_round_trip, "nf4": nf4_round_trip}


def oracle(folder, quantization=None, quantize_head=False):
    """transformers in float32, its weights rounded by PyTorch's FP8 cast or as bitsandbytes does."""
    model_class = _class_for(transformers.AutoConfig.from_pretrained(folder))
    model = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "_proj.weight" in name:
            parameter.copy_(ROUND_TRIPS[quantization](parameter))
        elif ".experts." in name:
            for expert in parameter:  # on disk, an expert's gate and up are matrices of their own
                for matrix in expert.chunk(2 if "gate_up" in name else 1):
                    matrix.copy_(ROUND_TRIPS[quantization](matrix))
        elif quantize_head and ("embed_tokens" in name or "lm_head" in name):
            parameter.copy_(fp8_round_trip(parameter))
    return model


def round_cache(model, kind):
    """Make the model attend to keys and values that PyTorch's casts have rounded as an FP8 cache does."""

    def round_trip(x):
        return x.to(torch.float8_e5m2).float() if kind == "fp8_e5m2" else fp8_round_trip(x)

    def attend(module, query, key, value, mask, **options):
        return eager_attention_forward(module, query, round_trip(key), round_trip(value), mask, **options)

    transformers.AttentionInterface.register(kind, attend)
    transformers.AttentionMaskInterface.register(kind, eager_mask)
    model.set_attn_implementation(kind)
    return model


def oracle_logits(model, token_ids):
    return model(torch.tensor([token_ids]), use_cache=False).logits[0]


def oracle_greedy(model, token_ids, count):
    """Every token from a whole pass of its own, so that no cache is involved."""
    answer = []
    for _ in range(count):
        answer.append(int(oracle_logits(model, token_ids + answer)[-1].argmax()))
    return answer


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.float().cpu() - expected.float().cpu()).abs().max() / expected.float().abs().max())


def edited_copy(source, target, config=None, tensors=None):
    """Copy a model, with config keys replaced, and with `tensors(dict)` applied to its weights, now in one file."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*") if tensors else None)
    if config:
        path = target / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        stored = stored_tensors(source)
        tensors(stored)
        save_file(stored, target / "model.safetensors")
    return target


def stored_tensors(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}
