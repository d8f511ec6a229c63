"""Rows to tokens and labels."""

import json
import shutil

import pytest

from sample_rows import ALPACA, ANSWER, CHAT, DOLLY, QUESTION, assert_equal, by_trl, supervised_text
from support import CHAT_TEMPLATE, column, make_model, make_tokenizer, random_rows, write_rows

FORMS = {
    "text": [
        {"text": "the sky is blue"},
        {"text": "déjà vu</s>"},
        {"text": "sea " * 50},
        {"text": "blue " * 9000},
    ],
    "completion": [
        {"prompt": "the sky", "completion": " is blue"},
        {"prompt": "the sk", "completion": "y merges across the boundary"},
        {"prompt": "a long reply", "completion": " is blue" * 9000},
        {"prompt": "truncated before its response " * 9, "completion": "lost"},
    ],
    "conversational completion": [{"prompt": QUESTION, "completion": ANSWER}],
    "messages": [{"messages": QUESTION + ANSWER}],
    "masked ids": [{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}],
    "ids": random_rows(6),
}


@pytest.mark.parametrize(
    ("form", "settings"),
    [(form, {}) for form in FORMS if form != "masked ids"]
    + [
        ("completion", {"completion_only_loss": False}),
        ("masked ids", {"completion_only_loss": True}),
    ],
)
def test_tokens_and_labels_are_those_of_trl(prepare, models, tmp_path, form, settings):
    expected = by_trl(models["llama"], FORMS[form], tmp_path, max_length=48, **settings)
    actual = prepare(FORMS[form], max_length=48, **settings)
    assert_equal(actual, expected)


def test_packing_makes_as_many_bins_as_trl(trimtab, job, rows, tmp_path):
    bins = by_trl(job["model_name_or_path"], rows, tmp_path, max_length=160, packing=True)
    out = trimtab.train(
        job,
        packing=True,
        max_length=160,
        per_device_train_batch_size=1,
        max_steps=None,
        num_train_epochs=1,
    )
    assert sorted(column(out, "tokens")) == sorted(len(ids) for ids in bins["input_ids"])


def test_renamed_columns_and_another_end_token(prepare):
    (row,) = prepare(
        [{"Q": "the sky", "a": " is"}],
        dataset_columns=["q=prompt", "a=completion"],
        eos_token="<pad>",
    )
    assert supervised_text(row) == " is<pad>"
    (row,) = prepare([DOLLY], dataset_text_field="context")
    assert supervised_text(row) == "<s>the sea</s>"


def test_ids_need_no_tokenizer(prepare, models, tmp_path):
    shutil.copy(models["llama"] / "config.json", tmp_path)
    (row,) = prepare([{"input_ids": [4, 5]}], model_name_or_path=tmp_path)
    assert row["input_ids"] == row["labels"] == [4, 5]


@pytest.mark.parametrize(("size", "held"), [(7, 7), (0.25, 8)])
def test_the_split_follows_the_seed_and_loses_no_row(prepare, size, held):
    rows = [{"input_ids": [i, i]} for i in range(50)]

    def split(seed):
        kept = prepare(rows, test_size=size, max_samples=30, seed=seed)
        assert sorted(row["input_ids"][0] for row in kept) == list(range(30))
        return [row["input_ids"][0] for row in kept if row["split"] == "eval"]

    assert len(split(1)) == held
    assert split(1) == split(1) != split(2)


def test_what_is_cut_or_dropped_is_counted(trimtab, job, tmp_path):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [1, 2, 3]},
        {"input_ids": [1] * 9, "labels": [1] * 9},
        {"input_ids": [1] * 9, "labels": [-100] * 8 + [1]},
        {"input_ids": [1], "labels": [1]},
    ]
    job |= {"dataset_name": write_rows(tmp_path / "rows.jsonl", rows), "max_length": 5}
    assert (
        "2 rows, 8 tokens, 6 supervised; 1 truncated; 1 dropped, with no supervised token within "
        "max_length 5; 1 dropped, with no supervised token\n"
    ) in trimtab.ok("data", **job).out
    assert "2 dropped, longer than max_length 5" in trimtab.ok("data", **job, overlong="drop").out


def test_rows_are_shown_as_text_with_the_supervised_part_marked(trimtab, job, tmp_path):
    path = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "[red]a\x1b[2J", "completion": " :smile:", "id": 1}]
    )
    shown = trimtab.ok("data", **job | {"dataset_name": path}).out
    assert "<s>[red]a\\x1b[2J« :smile:</s>»" in shown
    assert "columns not used: id" in shown
    assert f"from {path}" in shown


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_as_windows_saves_them(trimtab, prepare, job, tmp_path, encoding):
    rows = [{"input_ids": [4, 5], "note": "é\u2028"}, {"input_ids": [6, 7], "labels": None}]
    lines = [json.dumps(row, ensure_ascii=False).replace("input_ids", "Input_IDs ") for row in rows]
    path = tmp_path / "saved.jsonl"
    path.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert trimtab.rows(**job | {"dataset_name": path}) == prepare(rows)


def test_a_response_marker_that_is_tokenised_differently_in_context(prepare):
    (row,) = prepare([{"text": "the sky is blue"}], response_template="is ")
    alone = make_tokenizer()("is ", add_special_tokens=False).input_ids
    ids = row["input_ids"]
    assert all(ids[i : i + len(alone)] != alone for i in range(len(ids)))
    assert supervised_text(row) == " blue</s>"


def test_a_marker_that_is_missing_repeated_or_cut_off(trimtab, prepare, job, tmp_path):
    texts = ["the sky", "A: is A: blue", "sky " * 30 + "A: lost"]
    (row,) = prepare([{"text": text} for text in texts], response_template="A:", max_length=20)
    assert supervised_text(row) == " blue</s>"
    job |= {"dataset_name": tmp_path / "rows.jsonl", "max_length": 20}
    shown = trimtab.ok("data", **job, response_template="A:").out
    assert "1 dropped, without response_template" in shown
    assert "1 dropped, with no supervised token within max_length 20" in shown
    assert "1 with response_template more than once" in shown
    trimtab.refuses("data", job | {"response_template": "A:\\n"}, "3 without", "a backslash")
    trimtab.refuses("data", job | {"response_template": "sky A:"}, "raise max_length")


def test_the_end_token_is_learned_when_it_is_also_the_pad_token(trimtab, prepare, job, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(tmp_path / "model")
    make_model("llama", pad_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path / "model")
    job |= {"model_name_or_path": tmp_path / "model", "dataset_name": tmp_path / "rows.jsonl"}
    for row in ({"text": "the sky"}, ALPACA, {"prompt": "the sky", "completion": ""}):
        (tokens,) = prepare([row], model_name_or_path=tmp_path / "model")
        assert tokens["labels"][-1] == tokenizer.pad_token_id
    losses = column(trimtab.train(job), "loss")  # of that one token
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        ALPACA,
        {"text": "<s>the sky"},
        {"prompt": "<s>the", "completion": " sky"},
        {"prompt": QUESTION, "completion": ANSWER},
    ],
    ids="-".join,
)
def test_the_begin_token_is_not_doubled(prepare, row):
    assert CHAT_TEMPLATE.startswith("<s>")
    (tokens,) = prepare([row])
    begin = make_tokenizer().bos_token_id
    assert tokens["input_ids"][0] == begin
    assert begin not in tokens["input_ids"][1:]
