"""The real chat templates of the model families: their tokens, their replies, and their ends."""

import functools
import re
from pathlib import Path

import pytest

from downloads import download
from sample_rows import TRL_TEMPLATES
from support import make_tokenizer
from trimtab.data.drafts import tokenise
from trimtab.data.forms import Forms
from trimtab.data.rows import RowError
from trimtab.data.stops import Stops
from trimtab.data.tokenizer import Tokenizer
from trimtab.hub import auto_tokenizer
from trimtab.settings.config import SFTConfig

MARKUP = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c\S+?\uff5c>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")
# The tokens that end the last reply, an earlier one, and a tool call if the template writes one.
ENDS = {
    **dict.fromkeys(
        ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_vl", "lfm2_v2"), ("<|im_end|>",) * 3
    ),
    **dict.fromkeys(("gemma", "gemma3"), ("<end_of_turn>",) * 2),
    **dict.fromkeys(
        ("gemma4", "gemma4_v5", "gemma4_v10"), ("<turn|>", "<turn|>", "<|tool_response>")
    ),
    **dict.fromkeys(("phi3", "phi3_5", "phi4_mini"), ("<|end|>",) * 2),
    **dict.fromkeys(("phi4", "lfm2"), ("<|im_end|>",) * 2),
    "mistral": ("</s>",) * 2,
    "mistral_medium_3_5": ("</s>",) * 3,
    "olmo3_instruct": ("</s>", "<|im_end|>", "<|im_end|>"),
    "olmo3_think": ("</s>", "<|im_end|>"),
    "deepseekv3_v4": ("<\uff5cend▁of▁sentence\uff5c>",) * 2,
}
REAL = {
    "allenai/OLMo-2-0425-1B-Instruct": "<|endoftext|>",
    "HuggingFaceTB/SmolLM3-3B": "<|im_end|>",
    "ibm-granite/granite-3.3-2b-instruct": "<|end_of_text|>",
}
SCHEMA = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}}
LOOK = {"name": "look", "description": "Looks", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": LOOK}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, thought=None):
    return {"role": "assistant", "content": text} | (
        {"reasoning_content": thought} if thought else {}
    )


def call(place, result, text="", thought=None):
    function = {"name": "look", "arguments": {"at": place}}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    answer = {"role": "tool", "content": result, "tool_call_id": "call00001"}
    return [reply(text, thought) | {"tool_calls": calls}, answer]


# Replies have the words A1, A2 and so on, and the other roles Q1, Q2. "hi" is also in "<think>".
SYSTEM = [{"role": "system", "content": "Q0"}]
SINGLE = [user("Q1"), reply("A1")]
MULTI = [*SINGLE, user("Q2"), reply("A2")]
CALLS = [user("Q1"), *call("A1", "Q2"), *call("A2", "Q3"), reply("A3"), user("Q4"), reply("A4")]
TALKS = [user("Q1"), *call("A1", "Q2", "A2"), *call("A3", "Q3"), reply("A4")]
THINKS = [user("hi"), reply("A2", "A1"), user("Q1"), reply("A4", "A3")]
AGENT = [
    user("Q1"),
    *call("A2", "Q2", thought="A1"),
    reply("A4", "A3"),
    user("hi"),
    reply("A6", "A5"),
]


@functools.cache
def tokenizer_of(name):
    """One that adds a begin token, with the template's markup as its special tokens."""
    if name in REAL:
        files = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
        return auto_tokenizer.load(Path(download(name, "config.json", *files)), name)
    backend = make_tokenizer()
    backend.chat_template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    backend.add_tokens(sorted(set(MARKUP.findall(backend.chat_template))), special_tokens=True)
    backend.add_tokens(["<think>", "</think>"])
    return backend


class Trained:
    def __init__(self, name, messages=None, assistant_only=True, **row):
        config = SFTConfig(assistant_only_loss=assistant_only and bool(messages), max_length=None)
        tokenizer = Tokenizer(Path(), config)
        tokenizer.backend = backend = tokenizer_of(name)
        if messages:
            row |= {"messages": messages, "tools": tools_of(messages)}
        forms = Forms(config, tokenizer, stops := Stops(tokenizer))
        draft = forms.convert(forms.choose(row), row)
        (tokens,) = tokenise([draft], tokenizer)
        stops.add(tokens, draft)
        assert stops.fault is None
        self.ids, self.stops = tokens.ids, set(stops.found().values())
        self.text = backend.decode(tokens.ids)
        self.replies = runs(backend, tokens.ids, [label != -100 for label in tokens.labels])


def tools_of(messages):
    return TOOLS if any("tool_calls" in turn for turn in messages) else None


def runs(backend, ids, mask):
    """The supervised stretches, without the white space around them."""
    kept = (backend.decode([i]) if on else "\0" for i, on in zip(ids, mask, strict=True))
    return [run.strip() for run in "".join(kept).split("\0") if run]


def by_template(name, messages):
    options = {"tools": tools_of(messages), "return_dict": True}
    return tokenizer_of(name).apply_chat_template(messages, **options)["input_ids"]


def by_twin(name, messages):
    backend = tokenizer_of(name)
    marked = backend.apply_chat_template(
        messages,
        tools=tools_of(messages),
        chat_template=(TRL_TEMPLATES / f"{name}_training.jinja").read_text(),
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    return marked["input_ids"], runs(backend, marked["input_ids"], marked["assistant_masks"])


def chats_of(name):
    system = [] if name == "gemma" else [SYSTEM + MULTI]  # its template refuses one
    return [SINGLE, MULTI, *system, *([CALLS, TALKS] if len(ENDS[name]) == 3 else [])]


def words(text):
    return re.findall(r"[AQ]\d", str(text))


@pytest.mark.parametrize("name", ENDS)
def test_by_default_the_tokens_are_those_of_the_template(name):
    for messages in chats_of(name):
        assert Trained(name, messages, assistant_only=False).ids == by_template(name, messages)


@pytest.mark.parametrize("name", ENDS)
def test_the_replies_are_supervised_with_the_token_that_stops_them(name):
    for messages in chats_of(name):
        trained = Trained(name, messages)
        replies = [turn for turn in messages if turn["role"] == "assistant"]
        assert sorted(words(trained.replies)) == sorted(words(replies))
        ends = [ENDS[name][2 if "tool_calls" in turn else 1] for turn in replies[:-1]]
        ends.append(ENDS[name][0])
        assert trained.stops == set(ends)
        assert all(end in run for end, run in zip(ends, trained.replies, strict=True))
        assert "<s><s>" not in trained.text


@pytest.mark.parametrize("name", sorted(ENDS.keys() - {"gemma4_v10", "olmo3_instruct"}))
def test_the_loss_is_that_of_the_marked_twin(name):
    """The twins of the two that are left out write other text than their templates."""
    for messages in chats_of(name):
        trained = Trained(name, messages)
        ids, replies = by_twin(name, messages)
        assert trained.ids == ids
        # Phi's template ends the whole conversation with one more token.
        extra = re.compile(r"(?<=<\|end\|>)\s*</s>")
        assert [extra.sub("", r) for r in trained.replies] == [extra.sub("", r) for r in replies]


@pytest.mark.parametrize("assistant_only", [True, False])
@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("qwen3_5_think", "<think>\n"),
        ("qwen3_5_nothink", "<think>\n"),
        ("qwen3_6", "<think>\n"),
        ("gemma4_v5", "<|channel>thought\n"),
        ("gemma4_v10", "<|channel>thought\n"),
        ("lfm2_2_5_v4", "<think>"),
        ("mistral_medium_3_5", "[THINK]"),
        ("glm4_7", "<|assistant|><think>"),
        ("gptoss", "<|start|>assistant<|channel|>analysis<|message|>"),
    ],
)
def test_every_reply_keeps_its_reasoning(name, opening, assistant_only):
    for messages, count in ((THINKS, 4), (AGENT, 6)):
        trained = Trained(name, messages, assistant_only)
        expected = [f"A{n + 1}" for n in range(count)]
        assert all(opening + thought in trained.text for thought in expected[::2])
        assert sorted(words(trained.text)) == sorted(words(messages))
        assert words(trained.replies) == (expected if assistant_only else words(trained.text))


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "olmo3_think"])
def test_reasoning_in_the_content_starts_after_the_prompt(name):
    messages = [user("Q1"), reply("<think>\nA1\n</think>\n\nA2")] * 2
    trained = Trained(name, messages)
    assert (trained.ids, trained.replies) == by_twin(name, messages)


def test_results_in_a_turn_of_the_user():
    result = user("<tool_response>\nQ2\n</tool_response>")
    messages = [user("Q1"), reply("A2", "A1"), result, reply("A4", "A3"), *THINKS[2:]]
    trained = Trained("qwen3_6", messages)
    assert (trained.ids, trained.replies) == by_twin("qwen3_6", messages)


def test_results_that_a_template_writes_inside_the_reply():
    called = '<|tool_call>call:look{at:<|"|>%s<|"|>}<tool_call|><|tool_response>'
    assert Trained("gemma4_v10", TALKS).replies == [
        called % "A1",
        "A2" + called % "A3",
        "A4<turn|>",
    ]
    unlearned = [TALKS[0], TALKS[1] | {"weight": 0}, *TALKS[2:]]
    assert words(Trained("gemma4_v10", unlearned).replies) == ["A3", "A4"]


def test_a_reply_that_only_the_next_turn_ends():
    for assistant_only in (True, False):
        trained = Trained("glm4_7", CALLS, assistant_only)
        assert trained.ids == by_twin("glm4_7", CALLS)[0]
        assert trained.stops == {"<|user|>", "<|observation|>"}
    assert Trained("glm4_7", MULTI).replies == ["A1<|user|>", "A2<|user|>"]
    assert Trained("glm4_7", CALLS[:2]).replies[0].endswith("</tool_call><|observation|>")
    for row in (
        {"prompt": MULTI[:1], "completion": MULTI[1:2]},
        {"instruction": "Q", "output": "A1"},
    ):
        assert Trained("glm4_7", **row).replies == ["</think>A1<|user|>"]


def test_an_end_at_which_generation_would_not_stop_is_not_supervised():
    """gpt-oss writes <|return|>, which its template turns into <|end|> in a history."""
    trained = Trained("gptoss", MULTI)
    assert trained.ids == by_template("gptoss", MULTI)
    assert trained.replies == [f"<|channel|>final<|message|>{s}" for s in ("A1", "A2<|return|>")]
    assert trained.stops == {"<|return|>"}


def test_a_switch_in_the_system_prompt():
    name, messages = "HuggingFaceTB/SmolLM3-3B", [SYSTEM[0] | {"content": "Q0 /no_think"}, *MULTI]
    trained = Trained(name, messages)
    assert trained.ids == by_template(name, messages)
    assert trained.replies == ["A1<|im_end|>", "A2<|im_end|>"]


@pytest.mark.parametrize(("name", "end"), REAL.items())
def test_real_tokenizers(name, end):
    thought = "<think>\nA1\n</think>\n\nA2"
    for messages in (SINGLE, SYSTEM + MULTI, [user("Q1"), reply(thought)] * 2):
        trained = Trained(name, messages)
        assert trained.ids == Trained(name, messages, False).ids == by_template(name, messages)
        assert trained.replies == [m["content"] + end for m in messages if m["role"] == "assistant"]
        assert trained.stops == {end}
    with pytest.raises(RowError, match='leaves out "tool_calls"'):
        Trained(name, CALLS)
