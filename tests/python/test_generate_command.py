"""How `generate`, eval_samples and a trainer ask a model, and how they show its replies."""

import json
import os
import pty
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from markupsafe import escape
from transformers import AutoTokenizer

from reference import load
from support import MEASURED, check_promise, flags, read_json, weights_of, write_rows
from trimtab import SFTConfig, SFTTrainer
from trimtab.cli import replies
from trimtab.errors import InputError
from trimtab.safe_text import plain

USER, REPLY = {"role": "user", "content": "the sky?"}, {"role": "assistant", "content": "blue"}
ASKED = "<s>[user]\nthe sky?</s>\n[assistant]\n"
ALPACA = (
    "<s>Below is an instruction that describes a task. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\nthe sky?\n\n### Response:\n"
)


@pytest.fixture(scope="module")
def tokenizer(models):
    return AutoTokenizer.from_pretrained(models["llama"])


def reply_to(text, model, tokenizer, most=6):
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    options = {"attention_mask": torch.ones_like(ids), "eos_token_id": [1, 2]}
    new = model.generate(ids, max_new_tokens=most, **options)[0, ids.shape[1] :].tolist()
    return tokenizer.decode(new[:-1] if new[-1] in (1, 2) else new)


@pytest.fixture
def asked(trimtab, models, tokenizer, monkeypatch):
    """The texts of the prompts that reach the engine."""
    seen, generation_of = [], replies.generation_of

    def note(config, ids, *rest):
        seen[:] = map(tokenizer.decode, ids)
        return generation_of(config, ids, *rest)

    def ask(subject=models["llama"], **settings):
        with monkeypatch.context() as patch:
            patch.setattr(replies, "generation_of", note)
            trimtab.ok("generate", subject, max_new_tokens=1, **settings)
        return seen

    return ask


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": [USER]}, {}, ASKED),
        ({"messages": [USER, REPLY, USER, REPLY]}, {}, ASKED + "blue</s>\n" + ASKED[3:]),
        ({"conversations": [{"from": "human", "value": "the sky?"}]}, {}, ASKED),
        ({"prompt": "the sky?"}, {}, ASKED),
        ({"prompt": "the sky?", "system": "Be"}, {}, "<s>[system]\nBe</s>\n" + ASKED[3:]),
        ({"prompt": [USER], "completion": [REPLY]}, {}, ASKED),
        ({"prompt": "the sky is", "completion": " blue"}, {}, "<s>the sky is"),
        ({"chosen": [USER, REPLY], "rejected": [USER, REPLY]}, {}, ASKED),
        ({"instruction": "the sky?", "output": "blue"}, {}, ASKED),
        ({"instruction": "the sky?"}, {"prompt_format": "alpaca"}, ALPACA),
        ({"Question": "the sky?"}, {"dataset_columns": "question=instruction"}, ASKED),
        ({"text": "the sky"}, {}, "<s>the sky"),
        ({"text": "Q: a A: b"}, {"response_template": "A:"}, "<s>Q: a A:"),
    ],
    ids=str,
)
def test_a_row_is_asked_as_it_is_trained(asked, tmp_path, row, settings, expected):
    assert asked(dataset_name=write_rows(tmp_path / "rows.jsonl", [row]), **settings) == [expected]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": [USER, REPLY]}, {}, ASKED),
        ({"prompt": "the sea", "completion": " is green"}, {}, "<s>the sky?"),
        ({"instruction": "the sea?", "output": "green"}, {"prompt_format": "alpaca"}, ALPACA),
    ],
    ids=["chat", "text", "alpaca"],
)
def test_a_prompt_takes_the_form_of_the_training_rows(
    trimtab, asked, job, tmp_path, row, settings, expected
):
    job |= {"dataset_name": write_rows(tmp_path / "rows.jsonl", [row]), "use_peft": True}
    out = trimtab.train(job | settings, max_steps=1)
    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    assert asked(out, prompt="the sky?") == [expected]
    assert asked(tmp_path / "merged", prompt="the sky?") == [expected]


def test_a_streamed_reply_is_the_whole_one_as_text(trimtab, models, tokenizer):
    """Random bytes are parts of characters, and a terminal's commands."""
    settings = {"prompt": "the sky?", "max_new_tokens": 300, "temperature": 50, "seed": 4}
    (line,) = trimtab.ok("generate", models["llama"], "--json", **settings).out.splitlines()
    reply, printed = json.loads(line), trimtab.ok("generate", models["llama"], **settings).out
    assert reply["text"] == tokenizer.decode(replies.said(reply))
    assert "\x1b" in reply["text"]
    assert printed == plain(reply["text"]) + "\n"


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (None, {}, "give --prompt TEXT or --dataset_name FILE"),
        ({"text": "a"}, {"prompt": "b"}, "keep one"),
        ({"query": "a"}, {}, "line 1: the columns that are not null (query) hold no prompt"),
        ({"messages": [REPLY]}, {}, "has no message to reply to"),
        ({"messages": [USER], "images": ["a.png"]}, {}, "images"),
        ({"input_ids": [4], "attention_mask": [0]}, {}, "line 1: the prompt is empty"),
        ({"input_ids": [4, 331]}, {}, "has the id 331"),
        ({"input_ids": [4] * 9}, {"max_length": 8}, "prompt 1 has 9 tokens"),
    ],
    ids=str,
)
def test_bad_input(trimtab, models, tmp_path, row, settings, message):
    rows = row and write_rows(tmp_path / "rows.jsonl", [row])
    settings |= {"model_name_or_path": models["llama"], "dataset_name": rows}
    trimtab.refuses("generate", settings, message)


@pytest.mark.long
def test_a_chat_keeps_its_turns(models, tokenizer):
    ours, theirs = pty.openpty()
    os.write(ours, b"the sky?\nthe sky?\n/clear\nthe sky?\n\x04")
    command = [sys.executable, "-m", "trimtab", "generate", models["llama"], "--max_new_tokens=6"]
    printed = subprocess.check_output(command, stdin=theirs, text=True, timeout=120)
    os.close(ours), os.close(theirs)
    first = reply_to(ASKED, model := load(models["llama"]), tokenizer)
    second = reply_to(f"{ASKED}{first}</s>\n{ASKED[3:]}", model, tokenizer)
    assert first != second
    assert printed.split("> ")[1:] == [
        *(plain(f"{one}\n") for one in (first, second)),
        "",
        plain(f"{first}\n"),
        "\n",
    ]


@pytest.fixture
def chats(job, tmp_path):
    answers = ["blue", "<script>green</script>", "the sea"]
    rows = [{"messages": [USER, REPLY | {"content": answer}]} for answer in answers]
    path = write_rows(tmp_path / "chats.jsonl", rows)
    job |= {"dataset_name": path, "eval_dataset_name": path, "max_steps": 4, "learning_rate": 1e-2}
    job |= {"assistant_only_loss": True}
    return job | {"eval_steps": 2, "save_steps": 2, "eval_samples": 2, "max_new_tokens": 6}


def test_eval_samples(trimtab, chats, tokenizer, tmp_path):
    out = trimtab.train(chats, poison_buffers=True)
    text = (out / "samples.jsonl").read_text()
    lines = list(map(json.loads, text.splitlines()))
    assert [(line["step"], line["row"]) for line in lines] == [(2, 0), (2, 1), (4, 0), (4, 1)]
    assert [line["expected"] for line in lines[:2]] == ["blue", "<script>green</script>"]
    assert {line["prompt"] for line in lines} == {ASKED}
    assert lines[-1]["text"] == reply_to(ASKED, load(out), tokenizer)
    assert lines[-1]["text"] != reply_to(ASKED, load(chats["model_name_or_path"]), tokenizer)

    without = trimtab.train(chats, eval_samples=0, output_dir=tmp_path / "without")
    assert weights_of(without) == weights_of(out)
    planned = trimtab.plan(**chats)["ranks"][0]["phases"]
    assert planned == read_json(out / "plan.json")["ranks"][0]["phases"]
    assert 0 < planned["generate"] < planned["train"]

    trimtab.ok("report", out)
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;green" in page
    assert str(escape(plain(lines[0]["text"]))) in page

    shutil.rmtree(out / "checkpoint-4")
    assert (trimtab.train(chats, resume_from_checkpoint=True) / "samples.jsonl").read_text() == text


def test_eval_samples_of_token_ids(trimtab, job, rows):
    job |= {"eval_dataset_name": job["dataset_name"], "eval_samples": 40, "max_new_tokens": 1}
    out = trimtab.train(job, max_steps=1)
    model, lines = load(out), (out / "samples.jsonl").read_text().splitlines()
    for row, line in zip(rows, map(json.loads, lines), strict=True):
        start = row["labels"].count(-100)
        prompt = row["input_ids"][: start if start > 1 else len(row["labels"]) // 2]
        assert line["output_ids"] == [model(torch.tensor([prompt])).logits[0, -1].argmax().item()]
    trimtab.refuses("train", job | {"eval_dataset_name": None}, "eval_samples needs evaluation")


@pytest.mark.long
def test_a_cache_that_sets_the_peak_keeps_the_promise(chats):
    settings = chats | {"max_new_tokens": 2**17, "eval_samples": 1, "max_steps": 30}
    settings |= {"eval_steps": 30, "save_strategy": "no"}
    peak = subprocess.check_output([*MEASURED, "train", *flags(settings)])
    (rank,) = read_json(chats["output_dir"] / "plan.json")["ranks"]
    assert rank["phases"]["generate"] > 2**27 > rank["phases"]["train"]
    check_promise(int(peak), rank)


def test_the_closing_lines(trimtab, chats, rows_file, tmp_path):
    job = chats | {
        "eval_dataset_name": rows_file,
        "eval_samples": 0,
        "output_dir": tmp_path / "a b",
    }
    *_, best, last = trimtab.ok("train", **job).out.splitlines()
    assert best.startswith("The best evaluation was at step 2")
    assert best.endswith("a b/checkpoint-2.")
    assert trimtab.ok(*shlex.split(last.partition("trimtab ")[2]), max_new_tokens=2).out
    assert "The best" not in trimtab.ok("train", **chats).out


@pytest.mark.long
def test_a_trainer_replies(models, tokenizer, tmp_path):
    args = SFTConfig(tmp_path / "out", max_steps=2, learning_rate=1e-2, max_new_tokens=3)
    trainer = SFTTrainer(models["llama"], args, train_dataset=[{"messages": [USER, REPLY]}])
    assert trainer.generate("the sky?") == reply_to(ASKED, load(models["llama"]), tokenizer, 3)
    trainer.train()
    prompts = ["the sky?", [USER], tokenizer.encode(ASKED), {"instruction": "the sky?"}]
    prompts[2] = prompts[2][1:]
    expected = reply_to(ASKED, load(tmp_path / "out"), tokenizer)
    assert trainer.generate(prompts, max_new_tokens=6) == [expected] * 4
    with pytest.raises(InputError, match="but not num_beams"):
        trainer.generate("the sky?", num_beams=2)
