"""The name by which llama.cpp knows how a byte-level tokenizer splits text into words."""

from typing import Any

Step = dict[str, Any]

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_QWEN35 = (
    rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_CJK = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"

# By the patterns in their order, and then by whether a word that is a token skips the merges.
KNOWN: dict[tuple[str, ...], dict[bool, str]] = {
    (_GPT2,): {False: "gpt-2"},
    (_DIGIT, _GPT2): {False: "smollm"},
    (_by_letters(_DIGITS),): {True: "llama-bpe", False: "dbrx"},
    (_by_letters(_DIGIT),): {False: "qwen2"},
    (_QWEN35,): {False: "qwen35"},
    (_by_case(_DIGIT, ""),): {True: "tekken"},
    (_by_case(_DIGITS, f"{_ENDINGS}?"),): {False: "gpt-4o"},
    (_DIGITS, _CJK, _DEEPSEEK): {False: "deepseek-v3"},
}


def steps(part: Step | None, key: str) -> list[Step]:
    """A normalizer or pre-tokenizer of tokenizer.json, as a flat list."""
    if part is None:
        return []
    return [s for one in part[key] for s in steps(one, key)] if key in part else [part]


def names(splitting: list[Step]) -> dict[bool, str]:
    """Empty for steps that llama.cpp does not have."""
    *splits, last = splitting
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return {}
    return KNOWN.get((*map(_pattern, splits), *[_GPT2] * last["use_regex"]), {})


def _pattern(step: Step) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    # The second keeps only the matches, and the patterns that use it match all of any text.
    keeps = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    pattern: str = step["pattern"].get("Regex", "") if step["type"] == "Split" and keeps else ""
    return pattern.replace("\r", r"\r").replace("\n", r"\n")
