"""The tokenizer's keys in a GGUF file. It is read as Transformers loads it, as in training."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from gguf import TokenType

from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.gguf_export import chat, pre_tokenizers

_SPACE = "\u2581"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_PLAIN_TEXT = "Name 12 things.\nSky and sea"
# llama.cpp's parser of Gemma 4's replies has to see these.
_SHOWN = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_\w+)\|>')
# In a model named phi3, llama.cpp drops the spaces after every added token but these.
_NOT_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


class Spacing(NamedTuple):
    prefix: bool = False  # a space before each stretch of text between added tokens
    lead: str = ""  # before the chat template
    strips: bool = False  # no spaces after added tokens


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, owner: str) -> None:
        self._owner = owner
        self.notes: list[str] = []
        if not tokenizer.exists:
            raise InputError(f"{owner} has no tokenizer files, which a GGUF file needs; add them")
        self.tokenizer, self._backend = tokenizer, tokenizer.backend
        if not hasattr(self._backend, "backend_tokenizer"):
            self._refuse(f"is a {type(self._backend).__name__}, without a tokenizer.json")
        self._core = self._backend.backend_tokenizer
        parts = json.loads(self._core.to_str())
        self._model = parts["model"]
        self._added = {token["content"]: token for token in parts["added_tokens"]}
        self.texts = {i: text for text, i in self._model_words()}
        self.texts |= {token["id"]: text for text, token in self._added.items()}
        normalizing = pre_tokenizers.steps(parts["normalizer"], "normalizers")
        splitting = pre_tokenizers.steps(parts["pre_tokenizer"], "pretokenizers")
        self._by_bytes = any(step["type"] == "ByteLevel" for step in splitting)
        if self._by_bytes:
            self._pre = self._check_byte_level(normalizing, splitting)
        else:
            self._check_sentencepiece(normalizing, splitting)
        self.sample = chat.render(tokenizer, 3) if tokenizer.has_chat_template else None
        self.spacing = self._spacing()
        self.adds_bos = self._adds_bos()

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"{self._owner} cannot be exported as GGUF: its tokenizer {what}, so llama.cpp would "
            "make other tokens of a text; use the model as safetensors"
        )

    def _model_words(self) -> Any:
        if self._model["type"] != "BPE":
            self._refuse(f"is a {self._model['type']} model, not BPE")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self._model[key]:
                self._refuse(f"has a {key}")
        return self._model["vocab"].items()

    def _check_byte_level(self, normalizing: list[Any], splitting: list[Any]) -> str:
        for step in normalizing:
            if step["type"] != "NFC":  # which changes no text as it is usually typed
                self._refuse(f"has the normalizer {step['type']}")
        names = pre_tokenizers.names(splitting)
        if not names:
            self._refuse(f"has an unknown pre_tokenizer, {json.dumps(splitting)[:300]}")
        if not self._model["merges"]:
            self._refuse("has no merges")
        skips = self._model["ignore_merges"]
        if skips not in names and (word := self._beyond_merges()):
            self._refuse(f"has ignore_merges {json.dumps(skips)}, which matters for {word!r}")
        return names.get(skips) or names[not skips]

    def _beyond_merges(self) -> str | None:
        from tokenizers.models import BPE

        merging = BPE(self._model["vocab"], list(map(tuple, self._model["merges"])))
        words = (word for word in self._model["vocab"] if word not in self._added)
        return next((word for word in words if len(merging.tokenize(word)) != 1), None)

    def _check_sentencepiece(self, normalizing: list[Any], splitting: list[Any]) -> None:
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        for step in normalizing:
            if step not in (replace, {"type": "Prepend", "prepend": _SPACE}):
                self._refuse(f"has the normalizer {step['type']}")
        for step in splitting:
            marks = step.get("replacement") == _SPACE and not step["split"]
            idle = step.get("pattern") == {"String": " "} and replace in normalizing
            if not (marks or idle):
                self._refuse(f"has an unknown pre_tokenizer, {json.dumps(step)[:300]}")
        words = self._model["vocab"]
        if not self._model["byte_fallback"] or sum(map(bool, map(_BYTE.fullmatch, words))) < 255:
            self._refuse("has neither a byte-level pre_tokenizer nor byte_fallback")
        # llama.cpp joins any two pieces that make a token, as SentencePiece does.
        merges = set(map(tuple, self._model["merges"]))
        pieces = {word for word in words if word not in self._added and not _BYTE.fullmatch(word)}
        for word in pieces:
            for cut in range(1, len(word)):
                pair = word[:cut], word[cut:]
                if pair[0] in pieces and pair[1] in pieces and pair not in merges:
                    self._refuse(
                        f"has the token {word!r} but no merge of {pair[0]!r} and {pair[1]!r}"
                    )

    def _spacings(self) -> Iterator[Spacing]:
        stripping = any(token["rstrip"] for token in self._added.values())
        can_strip = stripping and {*_NOT_STRIPPING, "</s>"} <= set(self.texts.values())
        prefixes = self._encode("a")[:1] == self._as_llama_cpp("a", Spacing(prefix=True))[:1]
        for strips in (True, False) if can_strip else (False,):
            if prefixes and not self._by_bytes:
                yield Spacing(prefix=True, strips=strips)
            yield Spacing(strips=strips)
            if self.sample and not self._by_bytes:
                yield Spacing(lead=" ", strips=strips)

    def _spacing(self) -> Spacing:
        """llama.cpp has few rules for spaces around added tokens. One has to suit the chats."""
        text = self.sample or _PLAIN_TEXT
        wanted = self._encode(text)
        fitting = (s for s in self._spacings() if self._as_llama_cpp(s.lead + text, s) == wanted)
        spacing = next(fitting, None) or self._refuse("treats spaces by a rule of its own")
        if self._as_llama_cpp(_PLAIN_TEXT, spacing) != self._encode(_PLAIN_TEXT):
            self.notes.append(
                "chats get the tokenizer's own tokens in llama.cpp, but start a plain prompt with "
                "a space there"
            )
        for text, token in self._added.items():
            strips = spacing.strips and text not in _NOT_STRIPPING
            if token["lstrip"] or token["single_word"] or token["rstrip"] != strips:
                self.notes.append(
                    f"llama.cpp treats spaces beside {text} differently from the tokenizer, so a "
                    "message that starts or ends with one may get other tokens"
                )
                break
        return spacing

    def _encode(self, text: str) -> list[int]:
        return list(self._core.encode(text, add_special_tokens=False).ids)

    def _as_llama_cpp(self, text: str, spacing: Spacing) -> list[int]:
        cut = [word for word in self._added if self._kind(word) != TokenType.NORMAL]
        pattern = "|".join(map(re.escape, sorted(cut, key=len, reverse=True))) or "(?!)"
        ids, strips = [], False
        for i, part in enumerate(re.split(f"({pattern})", text)):
            if i % 2:
                ids.append(self._added[part]["id"])
                strips = spacing.strips and part not in _NOT_STRIPPING
            elif part := part.lstrip() if strips else part:
                marked = (" " * spacing.prefix + part).replace(" ", _SPACE)
                if self._by_bytes:
                    ids += self._encode(part)
                else:
                    ids += [token.id for token in self._core.model.tokenize(marked)]
        return ids

    def _adds_bos(self) -> bool:
        """llama.cpp adds it to chats too, in place of one that the template writes first."""
        bos = self._backend.bos_token_id
        if bos is None or self._core.encode("a").ids[0] != bos:
            return False
        if self.sample is None or self._encode(self.sample)[0] == bos:
            return True
        self.notes.append(
            f"the chat template does not start with {self.texts[bos]}, so llama.cpp will not add "
            "it; write it at the start of a plain prompt"
        )
        return False

    def _kind(self, text: str) -> Any:
        if not self._by_bytes and text == self._backend.unk_token:
            return TokenType.UNKNOWN
        if not self._by_bytes and _BYTE.fullmatch(text):
            return TokenType.BYTE
        if text not in self._added:
            return TokenType.NORMAL
        if self._added[text]["special"] and not _SHOWN.fullmatch(text):
            return TokenType.CONTROL
        of_spaces = not self._by_bytes and _SPACE in text and text in self._model["vocab"]
        return TokenType.NORMAL if of_spaces else TokenType.USER_DEFINED

    def keys(self, words: int, architecture: str) -> dict[str, Any]:
        """For a model with so many rows. It cannot be given a token beyond them, nor say one."""
        texts = [self.texts.get(i, f"[PAD{i}]") for i in range(words)]
        kinds = [
            self._kind(texts[i]) if i in self.texts else TokenType.UNUSED for i in range(words)
        ]
        keys: dict[str, Any] = {
            "tokens": texts,
            "token_type": list(map(int, kinds)),
            "add_bos_token": self.adds_bos,
            "add_eos_token": False,
        }
        merges = self._model["merges"]
        if self._by_bytes:
            keys |= {"model": "gpt2", "pre": self._pre, "merges": list(map(" ".join, merges))}
        else:
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            keys["scores"] = [-float(ranks.get(text, len(merges))) for text in texts]
            keys |= {"model": "llama", "add_space_prefix": self.spacing.prefix}
            if architecture == "gemma4" and self.adds_bos and not self.spacing.prefix:
                keys |= {"model": "gemma4", "merges": list(map(" ".join, merges))}
        for key, role in (("bos", "bos"), ("unknown", "unk"), ("padding", "pad")):
            token = getattr(self._backend, f"{role}_token_id")
            if token is not None and token < words:
                keys[f"{key}_token_id"] = token
        found = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        if self.tokenizer.has_chat_template:
            found["tokenizer.chat_template"] = self._template()
        return found | ({"general.name": "phi3"} if self.spacing.strips else {})

    def _template(self) -> str:
        """Of the special tokens, llama.cpp gives a template only two, and these even if unset."""
        template, before = self.tokenizer.chat_template({}), ""
        named = dict.fromkeys(("bos_token", "eos_token"), "") | self._backend.special_tokens_map
        for name in sorted(named.keys() & self.tokenizer.template_words({})):
            if isinstance(named[name], str) and not (name[:3] in ("bos", "eos") and named[name]):
                before += f"{{% set {name} = {json.dumps(named[name], ensure_ascii=False)} %}}"
        if self.spacing.lead:
            before += "{{ ' ' }}"
        # A block swallows the line break after it, and spaces before the next one.
        return before + "{##}\n" + template if before else template
