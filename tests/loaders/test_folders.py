"""Model folders as trainers, older libraries and the Hub's cache leave them."""

import json
import os
import re
import shutil
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qinfer import LLM, QinferError
from qinfer.text.tokenizer import Tokenizer
from tests.models import edited_copy, oracle, oracle_logits, prompt_ids, relative_error
from tests.ranks import logits_of, plans_of


def assert_same_model(folder, original):
    prompt = prompt_ids(original, 8)
    assert relative_error(logits_of(folder, prompt, ranks=2), oracle_logits(oracle(original), prompt)) < 1e-4


@pytest.fixture
def emptied(tiny, tmp_path):
    """The tiny Mistral's folder without its weights, and those weights."""
    folder = edited_copy(tiny("mistral"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    return folder, load_file(tiny("mistral") / "model.safetensors")


def test_a_pytorch_file_is_read_whatever_views_it_holds(tiny, emptied):
    folder, tensors = emptied
    flat = torch.cat([each.flatten() for each in tensors.values()])  # as FSDP saves them
    views = flat.split([each.numel() for each in tensors.values()])
    state = {name: view.view(each.shape) for (name, each), view in zip(tensors.items(), views, strict=True)}
    state["lm_head.weight"] = torch.nn.Parameter(state["lm_head.weight"].T.contiguous().T)
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(12)
    torch.save(state, folder / "pytorch_model.bin")
    for leftover in ("training_args.bin", "optimizer.pt", "adapter_model.bin"):
        (folder / leftover).write_bytes(b"not weights")
    assert_same_model(folder, tiny("mistral"))


def test_pytorch_shards_are_found_by_their_index(tiny, emptied):
    folder, tensors = emptied
    files = {name: f"pytorch_model-0000{1 + ('.1.' in name)}-of-00002.bin" for name in tensors}
    for file in set(files.values()):
        # The second also has stale copies, which the index does not point to.
        own = {name: each * (files[name] == file) for name, each in tensors.items() if file >= files[name]}
        torch.save(own, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_model(folder, tiny("mistral"))


class MakesAFolder:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def test_a_pickles_code_is_not_run(emptied):
    folder, tensors = emptied
    torch.save(tensors | {"extra": MakesAFolder(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(QinferError, match="could run its code"):
        plans_of(folder)
    assert not (folder / "ran").exists()


def compress(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in records.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: os.truncate(path, 50_000), "truncated"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "before 1.6"),
        (lambda path: torch.save([torch.ones(1)], path), "named tensors"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (compress, "uncompressed"),
    ],
)
def test_a_pytorch_file_that_cannot_be_streamed_is_explained(emptied, damage, words):
    folder, tensors = emptied
    torch.save(tensors, folder / "pytorch_model.bin")
    damage(folder / "pytorch_model.bin")
    with pytest.raises(QinferError, match=rf"pytorch_model\.bin.*{words}"):
        plans_of(folder)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: "module." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_wrappers_in_tensor_names_are_seen_through(tiny, emptied, rename):
    folder, tensors = emptied
    save_file({rename(name): each for name, each in tensors.items()}, folder / "model.safetensors")
    assert_same_model(folder, tiny("mistral"))


def test_stray_files_and_a_stale_index_are_passed_over(tiny, emptied):
    folder, tensors = emptied
    save_file(tensors, folder / "model.fp16.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')
    for stray in ("consolidated.safetensors", "._model.safetensors", "pytorch_model.bin", "model.Q4_0.gguf"):
        (folder / stray).write_bytes(b"not read")
    assert_same_model(folder, tiny("mistral"))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_as_transformers_holds_them(tiny, tmp_path, name):
    oracle(tiny(name)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_same_model(tmp_path, tiny(name))


@pytest.mark.parametrize("original_format", [True, False])
def test_the_text_part_of_a_gemma_3_that_reads_images(tiny, tmp_path, original_format):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = oracle(tiny("gemma3"))
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    )
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert_same_model(tmp_path, tiny("gemma3"))


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_head_that_is_stored_too_is_held_only_if_it_differs(tiny, tmp_path, differs):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1] *= 1 + differs

    folder = edited_copy(tiny("llama"), tmp_path / "model", tensors=store_head)
    assert_same_model(folder, folder)
    assert ("head" in plans_of(folder)[1][0].slices.matrices) == differs


def test_a_models_folder_in_the_hubs_cache_leads_to_its_snapshot(tiny, tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "c0ffee", shutil.copytree(tiny("mistral"), tmp_path / "blobs")
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("c0ffee")
    assert_same_model(tmp_path, tiny("mistral"))
    (blobs / "model.safetensors").unlink()
    with pytest.raises(QinferError, match="link to a file that is gone"):
        plans_of(tmp_path)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["config.json", "model.Q4_K_M.gguf"], "is no GGUF file"),
        (["adapter_config.json", "adapter_model.safetensors"], r"adapter_config\.json.*peft_type"),
        (["config.json", "adapter_config.json", "adapter_model.bin"], r"adapter_config\.json.*peft_type"),
        (["params.json", "consolidated.00.pth"], "Meta's or Mistral's own format"),
        (["checkpoint-500/config.json"], "such as .*checkpoint-500"),
        (["config.json"], "has no weights"),
        (["README.md"], r"has no config\.json"),
    ],
)
def test_a_folder_that_holds_something_else_is_explained(tiny, tmp_path, files, words):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(tiny("mistral") / "config.json", tmp_path / name)
    with pytest.raises(QinferError, match=words):
        LLM(tmp_path)


def test_a_cut_gguf_file_and_unlabelled_exl2_tensors_are_named(emptied):
    folder, tensors = emptied
    exl2 = {re.sub(r"_proj\.weight", "_proj.q_weight", name): each for name, each in tensors.items()}
    save_file(exl2, folder / "output.safetensors")
    (folder / "model.gguf").write_bytes(b"GGUF")
    for model, words in [(folder, "EXL2"), (folder / "model.gguf", "truncated")]:
        with pytest.raises(QinferError, match=words):
            LLM(model)


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("config.json", {"pad_token_id": -1, "max_sequence_length": 2048}),
        ("config.json", {"rms_norm_eps": 1, "num_hidden_layers": 2.0, "use_cache": 1}),
        ("config.json", {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}),
        ("tokenizer_config.json", {"tokenizer_class": "LLaMATokenizer"}),
        ("tokenizer_config.json", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}),
        ("tokenizer_config.json", {"tokenizer_class": "LlamaTokenizerFast"}),
        (
            "tokenizer_config.json",
            {"tokenizer_class": "LlamaTokenizerFast", "auto_map": {"AutoTokenizer": ["a.B", None]}},
        ),
    ],
)
def test_the_tokenizer_loads_from_an_odd_folder_and_runs_no_code(tiny, tmp_path, file_name, changes):
    folder = edited_copy(tiny("llama"), tmp_path / "model")
    (folder / file_name).write_text(json.dumps(json.loads((folder / file_name).read_text()) | changes))
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    assert Tokenizer(folder).encode("the fox") == Tokenizer(tiny("llama")).encode("the fox")


def test_a_chat_template_may_be_in_a_processors_file(tiny, tmp_path):
    folder = edited_copy(tiny("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": "Q: {{ messages[0].content }}"}')
    assert Tokenizer(folder).render_chat([{"role": "user", "content": "Hi"}]) == "Q: Hi"


@pytest.mark.parametrize(("name", "length"), [("lm_head.bias", 96), ("model.layers.0.block_sparse_moe.gate.bias", 5)])
def test_a_bias_on_the_head_or_a_router_is_not_ignored(tiny, tmp_path, name, length):
    folder = edited_copy(
        tiny("mixtral"), tmp_path / "model", tensors=lambda each: each.update({name: torch.ones(length)})
    )
    with pytest.raises(QinferError, match=f"{name}.*does not allow"):
        logits_of(folder, [1])


def test_weights_that_the_config_does_not_use_are_reported(tiny, tmp_path, caplog):
    LLM(tiny("qwen3_moe"), device="cpu").close()
    assert not caplog.messages
    LLM(edited_copy(tiny("qwen3"), tmp_path / "model", {"model_type": "llama"}), device="cpu").close()
    assert "no use for 4 stored weight(s), such as model.layers.0.self_attn.k_norm.weight" in caplog.text
