"""The tokens that end a trained reply."""

import pytest

from sample_rows import ALPACA, ANSWER, CHAT, QUESTION, TOOL_CHAT, TRL_TEMPLATES
from support import VOCABULARY, make_tokenizer, random_rows
from trimtab.data.dataset import Dataset
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

MARKUP = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|eom_id|>", "<|user|>", "<|assistant|>", "<|end|>", "<|start|>", "<|return|>", "<|call|>"),
]
TOKENIZER = make_tokenizer()
TOKENIZER.add_tokens(MARKUP, special_tokens=True)
TOKENIZER.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return TOKENIZER.save_pretrained(folder := tmp_path_factory.mktemp("marked")) and folder


def stops(folder, rows, template=None, **settings):
    path = template and str(TRL_TEMPLATES / f"{template}.jinja")
    config = SFTConfig(**{"chat_template_path": path, "max_length": None} | settings)
    with Dataset(config, folder, VOCABULARY, train_rows=rows) as dataset:
        found = TOKENIZER.convert_ids_to_tokens(dataset.stop_token_ids)
        assert dataset.stop_token == next(iter(found), None)
        return found


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (None, "</s>"),
        ("smollm2", "<|im_end|>"),
        ("qwen2_5_training", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("mistral", "</s>"),
        ("phi3", "<|end|>"),
        ("phi4_mini", "<|end|>"),
        ("gptoss", "<|return|>"),
    ],
)
def test_the_token_that_ends_a_turn_is_found_in_every_form(folder, template, end):
    for row in ({"messages": CHAT}, {"prompt": QUESTION, "completion": ANSWER}, ALPACA):
        assert stops(folder, [row], template) == [end]
    assert stops(folder, [{"messages": CHAT}], template, assistant_only_loss=True) == [end]
    assert stops(folder, [{"messages": CHAT}], template, max_length=5) == [end]


def test_a_template_that_ends_the_last_reply_differently(models, folder):
    rows = [{"messages": [*CHAT, *QUESTION, *ANSWER]}]
    assert stops(folder, rows, "olmo3_instruct") == ["<|im_end|>", "</s>"]
    with pytest.raises(InputError, match=r"'<\|end\|>', which is not a token"):
        stops(models["llama"], rows, "phi3")


def test_the_token_that_ends_a_tool_call(folder):
    rows = [{"messages": TOOL_CHAT}, {"messages": CHAT}]
    assert stops(folder, rows, "qwen2_5") == ["<|im_end|>"]
    assert stops(folder, rows, "llama3_1") == ["<|eot_id|>"]
    assert stops(folder, rows, "gptoss") == ["<|return|>", "<|call|>"]
    rows[0]["chat_template_kwargs"] = {"builtin_tools": ["look"]}
    assert stops(folder, rows, "llama3_1") == ["<|eot_id|>", "<|eom_id|>"]


def test_rows_with_no_template(folder, tmp_path):
    assert stops(folder, [{"text": "the sky"}]) == ["</s>"]
    assert stops(folder, [ALPACA], prompt_format="alpaca", eos_token="<pad>") == ["<pad>"]
    text = "<|user|>a<|end|><|assistant|>b<|im_end|>\n"
    assert stops(folder, [{"text": text}]) == ["<|im_end|>", "</s>"]
    ids = TOKENIZER.encode(text)
    rows = [{"input_ids": [*ids, 7], "labels": [*ids, -100]}]
    assert stops(folder, rows) == ["<|im_end|>"]
    assert stops(folder, random_rows(9)) == stops(tmp_path, rows) == []


def test_a_template_whose_replies_could_never_stop_is_refused(models, folder, tmp_path):
    rows = [{"messages": CHAT}]
    with pytest.raises(InputError, match=r"'<\|im_end\|>'.*never stop.*additional_special_tokens"):
        stops(models["llama"], rows, "qwen2_5")
    assert stops(models["llama"], rows, "qwen2_5", additional_special_tokens=MARKUP) == [MARKUP[1]]
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(InputError, match=r"no special token.*\{\{ eos_token"):
        stops(folder, rows, chat_template_path=str(tmp_path / "t.jinja"))


def test_the_pad_token_is_one_of_the_vocabulary(models):
    def pad(**settings):
        rows = [{"input_ids": [4, 5]}]
        with Dataset(SFTConfig(**settings), models["llama"], VOCABULARY, train_rows=rows) as data:
            return data.pad_token_id

    assert pad() is None
    assert pad(pad_token="</s>") == 1
    assert pad(pad_token="<p>", additional_special_tokens=["<p>"]) == len(make_tokenizer())
    with pytest.raises(InputError, match="pad_token is '<p>', which is not a token"):
        pad(pad_token="<p>")
