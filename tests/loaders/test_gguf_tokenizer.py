"""The tokenizer that a GGUF file's metadata stands for, against the one that the file was made from."""

import inspect
import io
import json
import random
import textwrap

import gguf
import pytest
import tokenizers
import transformers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from qinfer import QinferError
from qinfer.loaders import find_model, read_generation_defaults
from qinfer.loaders.gguf.splitting import SPLITTINGS
from qinfer.text.tokenizer import Tokenizer
from tests.gguf_files import DATA, rewritten, written
from tests.models import byte_level_tokenizer

PIECES = (
    *("the", " quick", "Fox", " HTTPServer", "camelCase", "don't", " I'LL", "'s", "1", "2024", " 1234567", "3.14"),
    *(" ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n", "!", "?!", "...", " //", "/\n", "_", "=>", "<", "|>"),
    *("café", "e\u0301", "Å", "ß", "İ", "日本語", "かな", "한글", "привет", "नमस्ते", "مرحبا", "٣٤", "½", "🦙", "👩‍🔬"),
    *("\u00a0", "\u3000", "\x00", "\ufeff"),
)
CHAT = [{"role": "user", "content": "Hi,  there\n"}, {"role": "assistant", "content": "é"}]
PROSE = inspect.getdoc(json).splitlines() + inspect.getsource(textwrap).splitlines()
Kind = gguf.TokenType


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def varied_texts(*more_pieces):
    generator = random.Random(0)
    mixed = ("".join(generator.choices(PIECES + more_pieces, k=generator.randrange(12))) for _ in range(300))
    return [*PIECES, *mixed, *PROSE[:40]]


def tokenizer_of(path, other=None):
    return Tokenizer(find_model(str(path)).download_tokenizer(other))


def with_vocabulary(path, **keys):
    return written(path, {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": keys[key] for key in keys})


def from_checkpoint(folder, pattern, path):
    """Write a checkpoint's tokenizer as the converter does, with the `gguf` package."""
    original, writer = transformers.AutoTokenizer.from_pretrained(folder), gguf.GGUFWriter(path, "llama")
    added = {id_: Kind.CONTROL if x.special else Kind.USER_DEFINED for id_, x in original.added_tokens_decoder.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pattern)
    writer.add_token_list([*original.convert_ids_to_tokens(range(len(original))), "[PAD]"])
    writer.add_token_types([*(added.get(id_, Kind.NORMAL) for id_ in range(len(original))), Kind.UNUSED])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_alike(own, original, *special):
    for text in varied_texts(*special):
        assert own.encode(text) == (ids := original.encode(text)), text
        assert own.decode(ids, skip_special_tokens=True) == original.decode(ids, skip_special_tokens=True), text
    assert own.encode_chat(CHAT) == original.encode_chat(CHAT)


def test_the_converters_tokenizer_is_the_original(tmp_path):
    byte_level_tokenizer().save_pretrained(tmp_path)
    assert_alike(tokenizer_of(DATA / "llama.gguf"), Tokenizer(tmp_path), "<s>", "</s>")


@pytest.mark.slow
def test_a_trained_models_tokenizer_is_the_original(tmp_path, real_model):
    folder = find_model(real_model).folder
    own = tokenizer_of(from_checkpoint(folder, "smollm", tmp_path / "model.gguf"))
    assert_alike(own, Tokenizer(folder), "<|im_start|>", "<|endoftext|>")


@pytest.mark.parametrize(("pattern", "class_name"), [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")])
def test_qwens_tokenizers_compose_accents_as_the_originals_do(tmp_path, pattern, class_name):
    original = getattr(transformers, class_name)().train_new_from_iterator(varied_texts(), 600, show_progress=False)
    original.add_tokens(["<think>"])
    original.chat_template = "{% for each in messages %}{{ each.content }}{{ eos_token }}{% endfor %}"
    original.save_pretrained(tmp_path)
    own = tokenizer_of(from_checkpoint(tmp_path, pattern, tmp_path / "model.gguf"))
    assert_alike(own, Tokenizer(tmp_path), "<think>", "<|endoftext|>")


def test_patterns_split_as_those_of_transformers_do():
    def split(pattern):
        splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        return list(map(splitter.pre_tokenize_str, texts))

    # transformers takes Pixtral's pattern for Llama 3's, but its vocabulary is Tekken.
    names, texts = (SPLITTINGS.keys() & GGUF_PRE_TOKENIZER_SPLITS.keys()) - {"pixtral"}, varied_texts()
    assert names >= {"llama-bpe", "tekken", "gpt-4o"}
    for [own], theirs in {(SPLITTINGS[name].patterns, GGUF_PRE_TOKENIZER_SPLITS[name]) for name in names}:
        assert split(own) == split(theirs)


@pytest.mark.parametrize("has_prefix", [True, False])
def test_scores_give_the_ids_of_sentencepiece(tmp_path, has_prefix):
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE + varied_texts()),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "add_dummy_prefix": has_prefix},
        **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2},
        **{"allow_whitespace_only_pieces": True, "character_coverage": 0.99, "num_threads": 1},
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    tokens, scores, kinds = zip(*gguf.vocab.SentencePieceVocab(tmp_path).all_tokens(), strict=True)
    lists = {"tokens": [each.decode() for each in tokens], "scores": list(scores), "token_type": list(map(int, kinds))}
    own = tokenizer_of(with_vocabulary(tmp_path / "model.gguf", model="llama", add_space_prefix=has_prefix, **lists))
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for text in varied_texts():
        assert own.encode(text) == (ids := original.encode(text, add_bos=True)), text
        assert own.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize("kind", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}], ids=["usual", "ollama"])
def test_gemma_4s_merges_give_the_ids_of_its_tokenizer(tmp_path, kind):
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    trained = transformers.GemmaTokenizer().train_new_from_iterator(PROSE, 400, show_progress=False)
    model = json.loads(trained.backend_tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), *bytes_]
    original = transformers.GemmaTokenizer({x: id_ for id_, x in enumerate(tokens)}, list(map(tuple, model["merges"])))
    kinds = [Kind.CONTROL if x in original.all_special_tokens else Kind.BYTE if x in bytes_ else 1 for x in tokens]
    lists = {"tokens": tokens, "token_type": list(map(int, kinds)), "merges": list(map(" ".join, model["merges"]))}
    own = tokenizer_of(with_vocabulary(tmp_path / "a.gguf", bos_token_id=original.bos_token_id, **kind, **lists))
    for text in varied_texts("<eos>"):
        assert own.encode(text) == [original.bos_token_id, *original.encode(text, add_special_tokens=False)], text


@pytest.mark.parametrize(
    ("special", "ends"),
    [
        (["<|im_start|>", "<|im_end|>", "<|endoftext|>"], ["<|im_end|>", "<|endoftext|>"]),
        (["<|eom_id|>", "<|python_tag|>", "<|eot_id|>"], ["<|eom_id|>", "<|eot_id|>"]),
        (["<|return|>", "<|end|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    ],
)
def test_the_tokens_that_end_a_turn_are_found_beside_the_one_that_is_named(tmp_path, special, ends):
    tokens = ["a", "</s>", *special]
    keys = {"tokens": tokens, "token_type": [1, 3, 3, 3, 1], "eos_token_id": 1}
    path = rewritten("llama", tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": keys[key] for key in keys})
    assert {tokens[id_] for id_ in read_generation_defaults(path).end_tokens} == {"</s>", *ends}


def test_a_list_of_end_tokens_is_obeyed(tmp_path):
    keys = {"tokens": ["a", "</s>", "<|user|>"], "token_type": [1, 3, 3], "eos_token_id": 1, "eos_token_ids": [1, 2]}
    path = rewritten("llama", tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": keys[key] for key in keys})
    assert read_generation_defaults(path).end_tokens == {1, 2}


def test_an_early_vocabulary_of_gemma_keeps_its_turns_and_spaces(tmp_path):
    """No key says that it adds no space, its opening of a turn is an ordinary token, and its spaces are marked."""
    kinds = {"<unk>": 2, "<bos>": 3, "<eos>": 3, "<start_of_turn>": 1, "▁▁": 4, "▁": 1, "a": 1}
    keys = {"model": "llama", "tokens": [*kinds], "token_type": [*kinds.values()], "scores": [0.0] * len(kinds)}
    metadata = {"general.architecture": "gemma2"} | {f"tokenizer.ggml.{key}": keys[key] for key in keys}
    own = tokenizer_of(written(tmp_path / "model.gguf", metadata))
    assert own.encode(text := "<start_of_turn>a  a a") == [1, 3, 6, 4, 6, 5, 6]
    assert own.decode([3, 6, 4, 6, 5, 6], skip_special_tokens=False) == text


def test_named_templates_are_kept(tmp_path):
    path = rewritten("llama", tmp_path / "model.gguf", {"tokenizer.chat_template.tool_use": "Tools"})
    assert tokenizer_of(path).render_chat(CHAT, tools=[{"type": "function"}]) == "Tools"
    assert tokenizer_of(path).render_chat(CHAT).startswith("<s>[user] Hi")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("pre", "viking", "pattern 'viking'"),
        ("pre", None, "pattern 'default'"),
        ("model", "rwkv", "kind 'rwkv'"),
        ("normalizer.lowercase", True, "normalizer.lowercase"),
        ("merges", None, "tokenizer.ggml.merges"),
        ("merges", ["no such"], "merge 'no such'"),
    ],
)
def test_a_tokenizer_is_never_guessed_but_another_can_be_given(tmp_path, tiny, key, value, words):
    path = rewritten("llama", tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value})
    with pytest.raises(QinferError, match=words):
        tokenizer_of(path)
    assert tokenizer_of(path, str(tiny("llama"))).has_chat_template


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "cache").touch()
    assert tokenizer_of(DATA / "llama.gguf").has_chat_template
