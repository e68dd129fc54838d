"""How byte-level tokenizers split text into words. A GGUF file has only the name of its pattern."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Splitting:
    patterns: tuple[str, ...]  # each splits the pieces that the one before leaves
    takes_whole_words: bool = False  # a word that is in the vocabulary is not built from merges
    opens_with_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # text is first brought into Unicode's form NFC


_CLITICS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CLITICS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)

# By the names that "tokenizer.ggml.pre" may have, separated by spaces.
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum trillion granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 midm-2.0": Splitting(
        _by_letters(_THREE_DIGITS), takes_whole_words=True, opens_with_bos=True
    ),
    "smaug-bpe glm4 glm5": Splitting(_by_letters(_THREE_DIGITS), takes_whole_words=True),
    "dbrx chatglm-bpe": Splitting(_by_letters(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen": Splitting(_by_letters(_DIGIT), composes=True),
    "qwen35": Splitting(_by_letters(_DIGIT, r"\p{L}\p{M}"), composes=True),
    "stablelm2 solar-open megrez": Splitting(_by_letters(_DIGIT)),
    "tekken pixtral": Splitting(_by_case(_DIGIT), takes_whole_words=True, opens_with_bos=True),
    "gpt-4o llama4": Splitting(_by_case(_THREE_DIGITS, f"{_CLITICS}?"), takes_whole_words=True),
    "deepseek-v3": Splitting(_DEEPSEEK),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
