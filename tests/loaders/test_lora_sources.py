"""Finding an adapter and its base, on disk and on the stand-in for the Hub, as the commands and `LLM` do."""

import click
import pytest
import torch
from safetensors.torch import load_file

from qinfer import LLM, QinferError, SamplingParams
from qinfer.commands.serve import serve
from qinfer.config.options import parse_options
from qinfer.loaders import find_model
from qinfer.planning.load_plan import find_source, open_model
from qinfer.workflows.convert import convert
from qinfer.workflows.plan import forecast
from tests.adapters import WEIGHTS, edit, write_adapter
from tests.loaders.test_hub import client, hub  # noqa: F401
from tests.models import byte_level_tokenizer, edited_copy, oracle_logits, prompt_ids, relative_error
from tests.prediction_heads import with_head
from tests.quantizers import gptq, quantized_copy
from tests.ranks import logits_of

CONFIG = "adapter_config.json"


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    folder, prompt = tmp_path_factory.mktemp("adapter"), prompt_ids(tiny("llama"), 9)
    return folder, prompt, oracle_logits(write_adapter(tiny("llama"), folder), prompt)


@pytest.fixture
def adapter(written, tmp_path):
    return edited_copy(written[0], tmp_path / "adapter")


@pytest.fixture
def published(hub, client, adapter, monkeypatch):  # noqa: F811
    """The stand-in has the adapter as owner/model."""
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{hub.server_port}")
    hub.files = {path.name: path.read_bytes() for path in adapter.iterdir()} | {"training_args.bin": b"no"}
    return hub


def opened(model, **keywords):
    options = parse_options(model, **keywords)
    return open_model(find_source(options), options)


@pytest.mark.slow
def test_workers_run_an_adapter_beside_a_quantized_model(tiny, tmp_path):
    """Decoding is replayed from a recorded step."""
    base, decoded = quantized_copy(tiny("llama"), tmp_path, *gptq())
    reference, prompt = write_adapter(decoded, tmp_path / "adapter", r=16), prompt_ids(base, 9)
    expected = reference.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, 9:]
    with LLM(base, lora=tmp_path / "adapter", tensor_parallel_size=2, dtype="float32", max_model_len=64) as llm:
        assert relative_error(llm.logits(prompt), oracle_logits(reference, prompt)) < 1e-4
        [answer] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    assert list(answer.outputs[0].token_ids) == expected.tolist()


@pytest.mark.slow
def test_a_prediction_head_drafts_for_an_adapter_with_a_larger_vocabulary(tiny, tmp_path):
    base, _ = with_head(tiny("glm4_moe"), tmp_path / "base")
    settings = {"vocabulary": 333, "target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    reference, prompt = write_adapter(base, tmp_path / "adapter", **settings), [330, 5, 9, 321]
    expected = reference.generate(input_ids=torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, 4:]
    with LLM(tmp_path / "adapter", draft="mtp", tensor_parallel_size=2, dtype="float32", max_model_len=64) as llm:
        [answer] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    assert list(answer.outputs[0].token_ids) == expected.tolist()


def test_an_adapter_on_the_hub_finds_its_base_and_then_works_offline(published, written, tiny, monkeypatch):
    _, prompt, expected = written
    report = forecast(parse_options(tiny("llama"), lora="owner/model"), "1xT4")
    assert "--lora owner/model" in report.command
    assert published.fetched == {CONFIG}
    assert opened("owner/model").folder == tiny("llama")
    assert published.fetched == {CONFIG, WEIGHTS}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for logits in (logits_of("owner/model", prompt), logits_of(tiny("llama"), prompt, lora="owner/model")):
        assert relative_error(logits, expected) < 1e-4


@pytest.mark.parametrize("trainer", ["early Unsloth", "another machine"])
def test_the_base_is_found_as_trainers_name_it(adapter, tiny, trainer, monkeypatch):
    asked, commit = [], "0123456789" * 4
    settings, revision = {
        "early Unsloth": ({"base_model_name_or_path": "owner/model", "revision": "unsloth"}, None),
        "another machine": ({"base_model_name_or_path": f"/gone/hub/models--owner--model/snapshots/{commit}/"}, commit),
    }[trainer]

    def on_the_hub(name, revision, cache_dir):
        asked.append((name, revision))
        return find_model(str(tiny("llama")) if name == "owner/model" else name)

    monkeypatch.setattr("qinfer.loaders.lora.source.find_model", on_the_hub)
    edit(adapter, **settings)
    assert opened(adapter).folder == tiny("llama")
    assert asked[-1] == ("owner/model", revision)


@pytest.mark.parametrize("prefix", ["base_model.model.", "_orig_mod.", "module."])
def test_a_trainers_wrapper_and_a_misspelled_task_change_nothing(adapter, written, prefix):
    edit(adapter, lambda all: {prefix + name: each for name, each in all.items()}, task_type="CASUAL_LM")
    assert relative_error(logits_of(adapter, written[1]), written[2]) < 1e-4


def test_a_pickled_adapter_is_read_from_a_folder_and_never_fetched(published, adapter, written):
    torch.save(load_file(adapter / WEIGHTS), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    assert relative_error(logits_of(adapter, written[1]), written[2]) < 1e-4
    published.files = {path.name: path.read_bytes() for path in adapter.iterdir()}
    with pytest.raises(QinferError, match=r"pickle.*hf download"):
        opened("owner/model")
    assert published.fetched == {CONFIG}


def test_an_adapter_for_another_model_is_refused_before_the_base_is_fetched(published, adapter, tiny):
    published.files = {path.name: path.read_bytes() for path in tiny("mistral").iterdir()}
    with pytest.raises(QinferError, match="made for this model"):
        opened("owner/model", lora=adapter)
    assert published.fetched == {"config.json"}


def test_convert_refuses_a_quantized_base_before_it_is_fetched(published, adapter, tiny, tmp_path):
    quantized, _ = quantized_copy(tiny("llama"), tmp_path, *gptq())
    published.files = {path.name: path.read_bytes() for path in quantized.iterdir()}
    with pytest.raises(QinferError, match="cannot be merged"):
        convert(parse_options("owner/model", lora=adapter), str(tmp_path / "out"))
    assert published.fetched == {"config.json"}


@pytest.mark.parametrize("words", [["--enable-lora"], ["--lora-modules", "a=folder"]], ids=str)
def test_the_flags_of_vllm_point_to_ours(words):
    with pytest.raises(click.UsageError, match="--lora ADAPTER"):
        serve.main(["model", *words], standalone_mode=False)


def test_an_adapters_own_tokenizer_is_used(adapter, tiny):
    assert opened(adapter).tokenizer_folder == tiny("llama")
    byte_level_tokenizer().save_pretrained(adapter)
    (adapter / "config.json").write_text((tiny("llama") / "config.json").read_text())  # as some trainers do
    assert opened(adapter).tokenizer_folder == adapter
    assert opened(adapter, tokenizer=tiny("llama")).tokenizer_folder == tiny("llama")


def test_an_adapter_in_the_models_folder_is_applied_only_if_asked(adapter, written, tiny, tmp_path, caplog):
    folder = edited_copy(tiny("llama"), tmp_path / "both")
    for name in (CONFIG, WEIGHTS):
        (folder / name).write_bytes((adapter / name).read_bytes())
    assert relative_error(logits_of(folder, written[1], lora=folder), written[2]) < 1e-4
    assert not caplog.text
    assert relative_error(logits_of(folder, written[1]), written[2]) > 0.01
    assert "not merged into that model already, add --lora" in caplog.text


def test_what_is_no_adapter_is_explained(adapter, tiny, tmp_path):
    base = tiny("llama")
    for model, lora, words in [
        (adapter, adapter, "takes only one"),
        (base, base, f"has no {CONFIG}"),
        (base, adapter / WEIGHTS, "is a file. Give the folder"),
        (base, "adapter.gguf", "adapters in GGUF"),
        (base, tmp_path, "such as .*adapter"),
        (tmp_path, None, "such as .*adapter"),
        (base, tmp_path / "gone", "no folder"),
    ]:
        with pytest.raises(QinferError, match=words):
            opened(model, lora=lora)
    with pytest.raises(QinferError, match="is an input"):
        convert(parse_options(adapter), str(adapter), force=True)
    for name, words in [(None, "has no"), (str(tmp_path / "gone"), "was made for"), (str(adapter), "adapter too")]:
        edit(adapter, base_model_name_or_path=name)
        with pytest.raises(QinferError, match=f"{words}.*BASE --lora"):
            opened(adapter)
    (adapter / WEIGHTS).unlink()
    with pytest.raises(QinferError, match="is missing"):
        opened(base, lora=adapter)
