import json
import re
from contextlib import closing
from typing import Literal

import pydantic
import pytest
import torch
import transformers

from qinfer import LLM, GuidedDecodingParams, QinferError, SamplingParams, StructuredOutputsParams
from qinfer.config.options import parse_options
from qinfer.engine.grammars import Grammars
from qinfer.engine.model_settings import ModelSettings
from qinfer.loaders import read_spec
from qinfer.text.tokenizer import Tokenizer
from qinfer.worker.penalties import RuledParams
from qinfer.worker.sampler import Sampler, sample
from qkernels import NOT_FINITE, load_backend
from tests.models import byte_level_tokenizer


class Pet(pydantic.BaseModel, extra="forbid", strict=True):
    kind: Literal["fox", "dog"]
    name: str = pydantic.Field(max_length=4)
    ages: list[pydantic.conint(ge=0, le=30)] = pydantic.Field(min_length=1, max_length=2)


def matches(pattern):
    return lambda text: re.fullmatch(pattern, text)


FORMATS = [
    ({"json": Pet, "disable_any_whitespace": True}, Pet.model_validate_json),
    ({"json": json.dumps(Pet.model_json_schema()), "whitespace_pattern": " ?"}, Pet.model_validate_json),
    (
        {"json": {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}}
        | {"disable_additional_properties": True, "disable_any_whitespace": True},
        matches('{"a": null}'),
    ),
    ({"regex": "[0-9]{2,5}(é|日本)"}, matches("[0-9]{2,5}(é|日本)")),
    ({"choice": ["fox", "foxes", 'a "😀"', "a.*"]}, ["fox", "foxes", 'a "😀"', "a.*"].__contains__),
    ({"grammar": 'start: "(" N ("+" N)~0..2 ")"\nN: /[0-9]/'}, matches(r"\([0-9](\+[0-9]){0,2}\)")),
    ({"grammar": 'root ::= word "," word\nword ::= "ab" | [x-z]'}, matches("(ab|[x-z]),(ab|[x-z])")),
]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama"), tensor_parallel_size=2, dtype="float32") as llm:
        yield llm


def test_a_random_model_keeps_to_each_format_beside_free_requests(llm):
    free = SamplingParams(seed=1, max_tokens=30)
    [alone] = llm.generate("Hi", free)
    params = [SamplingParams(n=3, seed=0, top_p=0.95, max_tokens=None, structured_outputs=each) for each, _ in FORMATS]
    *outputs, beside = llm.generate(["Hi"] * (len(params) + 1), [*params, free])
    assert beside.outputs == alone.outputs
    for output, (_, is_valid) in zip(outputs, FORMATS, strict=True):
        assert all(each.finish_reason == "stop" and is_valid(each.text) for each in output.outputs)
    assert llm.generate("Hi", params[3])[0].outputs == outputs[3].outputs


def test_a_dead_end_fails_only_its_own_request(llm):
    only_b = llm.get_tokenizer().convert_tokens_to_ids("b")
    with pytest.raises(QinferError, match="No token can continue"):
        llm.generate("Hi", SamplingParams(structured_outputs={"regex": "[0-9]b[0-9]"}, stop_token_ids=[only_b]))
    [output] = llm.generate("Hi", SamplingParams(guided_decoding=GuidedDecodingParams(choice=["x"], backend="any")))
    assert output.outputs[0].text == "x"


def test_the_other_samplers_give_one_answer_alone_and_in_a_batch(llm):
    fields = {"nsigma": 2, "typical_p": 0.9, "xtc_probability": 0.5, "xtc_threshold": 0.02, "dry_multiplier": 0.8}
    params = SamplingParams(seed=0, max_tokens=60, ignore_eos=True, banned_strings=list("aeiou"), **fields)
    [alone], [_, beside] = llm.generate("Hi", params), llm.generate(["a", "Hi"], params)
    assert alone.outputs == beside.outputs
    assert not set("aeiouAEIOU") & set(alone.outputs[0].text)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    inner, folder = byte_level_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    inner.add_tokens(["<think>", "</think>", "D7", "Dx", "\n\n"])
    inner.save_pretrained(folder)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def settings(tiny):
    options = parse_options("model", override_generation_config={"eos_token_id": [0, 2]})
    settings = ModelSettings(tiny("llama"), read_spec(tiny("llama")), options)
    with closing(settings.grammars):
        yield settings


@pytest.fixture
def start(settings, tokenizer):
    def sampler_for(**fields):
        params = settings.with_rules(SamplingParams(**{"temperature": 0, "max_tokens": None} | fields), tokenizer)
        sampler = Sampler(params, "seed", [1])
        sampler.prepare(settings.grammars.vocabulary)
        return sampler, params.end_tokens

    return sampler_for


@pytest.fixture
def write(start, settings, tokenizer):
    def text_of(wishes, **fields):
        """Return what a model writes that wants each of these pieces in turn, or else a 5, or else to end."""
        (sampler, ends), tokens = start(**fields), []
        for wish in wishes:
            logits = torch.zeros(1, settings.grammars.vocabulary.size)
            for rank, piece in enumerate(["</s>", "5", wish], 1):
                [token] = tokenizer.encode(piece, add_special_tokens=False)
                logits[0, token] = rank
            tokens += sample(logits, [sampler], load_backend("torch")).tolist()
            assert not sampler.dead_end
            if tokens[-1] in ends:
                break
            sampler.count(tokens[-1])
        return tokenizer.decode(tokens, skip_special_tokens=False)

    return text_of


@pytest.mark.parametrize(
    ("fields", "wishes", "expected"),
    [
        ({}, ["</s>"] * 9, "55</s>"),
        ({}, ["<pad>"] * 9, "55<pad>"),
        ({"min_tokens": 3}, ["</s>"] * 9, "555</s>"),
        ({"min_tokens": 8}, ["</s>"] * 9, "5555<pad>"),
        ({"ignore_eos": True}, ["</s>"] * 9, "5555<pad>"),
        ({"logit_bias": {2: 100, 70: 100, 0: -100}, "temperature": 0.01}, ["7"] * 9, "77</s>"),
    ],
)
def test_an_answer_ends_only_where_its_format_may(write, fields, wishes, expected):
    assert write(wishes, structured_outputs={"regex": "[0-9]{2,4}"}, **fields) == expected


def test_a_stop_token_does_not_cut_the_format_short(write, tokenizer):
    seven = tokenizer.encode("7", add_special_tokens=False)
    assert write("7777", structured_outputs={"regex": "[0-9]{2,4}"}, stop_token_ids=seven) == "557"


@pytest.mark.parametrize(
    ("markers", "wishes", "expected"),
    [
        (["</think>"], ["a", "</s>", "<s>", "</think>", "\n\n", "\n", "a", "a"], "a5<s></think>\n\n55<pad>"),
        (["</think>", "<think>"], ["<think>", "a", "</think>", "7", "\n", "</s>"], "<think>a</think>75</s>"),
        (["</think>", "<think>"], ["a", "<think>", "</s>"], "55</s>"),
        (["END", "go"], ["g", "x", "E", "N", "Dx", "E", "N", "D", "x", "x", "</s>"], "goEN5END55</s>"),
        (["<s>x<s>"], ["<s>", "y", "<s>", "x", "<s>", "y", "y", "</s>"], "<s>y<s>x<s>55</s>"),
    ],
)
def test_reasoning_is_free(write, markers, wishes, expected):
    asked = StructuredOutputsParams(regex="[0-9]{2}")._after_reasoning(*markers)
    assert write(wishes, structured_outputs=asked).replace("<pad>", "</s>") == expected.replace("<pad>", "</s>")


@pytest.mark.parametrize(
    ("asked", "text"),
    [
        ({"json": {"propertyNames": {"type": "string"}, "additionalProperties": {"uniqueItems": False}}}, '{"a":[]}'),
        ({"json": '\ufeff{"const": 1}'}, "1"),
        ({"choice": ["a\x7f"]}, "a\x7f"),
    ],
)
def test_a_format_is_not_refused_for_its_spelling(write, asked, text):
    assert write(text, structured_outputs=asked).startswith(text)


def test_a_json_object_has_only_so_much_whitespace(write):
    assert write("{" + " " * 41, structured_outputs={"json_object": True}).count(" ") == 40


def test_a_mask_hides_no_overflow_and_needs_no_value_from_the_device(start, settings):
    (sampler, _), size = start(structured_outputs={"choice": ["a"]}, temperature=1), settings.grammars.vocabulary.size
    assert sample(torch.full((1, size), torch.nan), [sampler], load_backend("torch")).tolist() == [NOT_FINITE]
    assert sample(torch.empty(20, size, device="meta"), [sampler, None] * 10, load_backend("torch")).shape == (20,)


CHAIN = {"$defs": {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no text can match"),
        ({"json": "{"}, "no valid JSON schema"),
        ({"json": "[" * 100_000}, "no valid JSON schema"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"const": "a" * 300_000}}, "the limit is 262144"),
        ({"json": CHAIN}, "too deeply nested"),
        ({"json": {"type": "object", "properties": {str(n): {"type": "null"} for n in range(700)}}}, "large|over 1 s"),
        ({"regex": "a?" * 100_000}, "takes over 1 s"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "\ud800"}, "cannot be used"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"choice": "ab"}, "choice must be a list"),
        ({}, "exactly one of"),
        ({"regex": "a", "json_object": True}, "exactly one of"),
        ({"structural_tag": "{}"}, "no option structural_tag"),
        ({"regex": "a", "_reasoning": ("a", "b")}, "A key of structured_outputs"),
    ],
)
def test_a_format_that_cannot_be_followed_is_refused_with_its_cause(start, asked, cause):
    with pytest.raises(QinferError, match=cause):
        start(structured_outputs=asked)


def test_a_sentencepiece_vocabulary_with_fallback_bytes(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("a", "b")]).save_pretrained(tmp_path)
    tokenizer, pattern = Tokenizer(tmp_path), "ab( a|é|b){3} 日"
    with closing(Grammars(len(pieces))) as grammars:
        grammar = grammars.compile(StructuredOutputsParams(regex=pattern), tokenizer)
    for seed in "abcd":
        params = RuledParams(grammar=grammar, end_tokens=frozenset({2}), banned_strings=["BBB"])
        sampler, tokens = Sampler(params, seed, [1]), [vocabulary["b"]]
        sampler.prepare(grammars.vocabulary)
        while tokens[-1] != 2:
            tokens += sample(torch.zeros(1, len(pieces)), [sampler], load_backend("torch")).tolist()
            sampler.count(tokens[-1])
        text = tokenizer.decode(tokens, skip_special_tokens=True)[1:]
        assert re.fullmatch(pattern, text)
        assert "bbb" not in text
