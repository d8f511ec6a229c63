"""The forms of pairs and labelled rows, and the settings of their objectives."""

import csv
import json

import pytest

from preferences import labelled, pairs
from support import PAD, make_tokenizer, write_rows
from trimtab import DPOConfig, DPOTrainer, InputError, KTOConfig, RewardConfig, SFTConfig

ASK = {"role": "user", "content": "is the sky blue"}
YES, NO = ({"role": "assistant", "content": text} for text in ("it is", "not green"))
CHAT = {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
TEXT = {"prompt": "the sky is", "chosen": " blue", "rejected": " green"}


def shared(turn):
    return {"from": "human" if turn is ASK else "gpt", "value": turn["content"]}


def answer(sequence):
    return make_tokenizer().decode([label for label in sequence["labels"] if label != -100])


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": ASK["content"], "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": [ASK], "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"messages": [ASK, YES], "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": ASK["content"], "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASK], "chosen": YES["content"], "rejected": NO["content"]},
        {"conversations": [shared(ASK)], "chosen": shared(YES), "rejected": shared(NO)},
        {name: json.dumps(value) for name, value in CHAT.items()},
    ],
)
@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_spellings_of_one_chat(prepare, row, objective):
    assert prepare([row], objective=objective) == prepare([CHAT], objective=objective)


def test_only_the_answers_are_supervised(prepare):
    (chat,), (text,) = (prepare([row], objective="dpo") for row in (CHAT, TEXT))
    assert (answer(chat["chosen"]), answer(chat["rejected"])) == ("it is</s>\n", "not green</s>\n")
    assert (answer(text["chosen"]), answer(text["rejected"])) == (" blue</s>", " green</s>")
    whole = {"chosen": "the sky is blue", "rejected": "the sky is green"}
    assert prepare([whole], objective="dpo") == [text]


def test_an_answer_may_be_json(prepare):
    (row,) = prepare([TEXT | {"chosen": '{"a": [1]}', "rejected": "[]"}], objective="dpo")
    assert answer(row["chosen"]) == '{"a": [1]}</s>'


def test_alpaca_rows_read_as_for_sft(prepare):
    asked = {"instruction": "is it", "input": "the sky", "history": [["the sea", "green"]]}
    (row,) = prepare([asked | {"chosen": "blue", "rejected": "not"}], objective="dpo")
    for side, text in (("chosen", "blue"), ("rejected", "not")):
        (alone,) = prepare([asked | {"output": text}], completion_only_loss=True)
        assert row[side] | {"split": "train"} == alone
        assert answer(alone) == f"{text}</s>"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, YES], "label": "False"},
        {"conversations": [shared(ASK), shared(YES)], "kto_tag": 0},
    ],
)
def test_spellings_of_a_labelled_row(prepare, row):
    (expected,) = prepare([{"prompt": [ASK], "completion": [YES], "label": False}], objective="kto")
    assert prepare([row], objective="kto") == [expected]
    assert expected["label"] is False


def test_a_table(trimtab, models, prepare, tmp_path):
    rows = labelled(5)
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    job = {"model_name_or_path": models["llama"], "dataset_name": tmp_path / "rows.csv"}
    assert trimtab.rows(**job, objective="kto") == prepare(rows, objective="kto")


def test_a_score_is_of_the_last_token_that_is_not_padding(prepare):
    (row,) = prepare([{"chosen_ids": [5, 6, PAD], "rejected_ids": [5, 7]}], objective="reward")
    assert row["chosen"]["input_ids"] == [5, 6]
    (row,) = prepare([TEXT], objective="reward", pad_token="</s>")
    assert make_tokenizer().decode(row["chosen"]["input_ids"]) == "<s>the sky is blue"


def test_pairs_that_teach_nothing_are_counted(trimtab, models, tmp_path):
    long = " the sea is green" * 9
    rows = [
        TEXT,
        TEXT | {"rejected": TEXT["chosen"]},
        TEXT | {"chosen": long + " blue", "rejected": long + " not"},
        TEXT | {"prompt": long},
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    job = {"model_name_or_path": models["llama"], "dataset_name": path, "objective": "dpo"}
    out = trimtab.ok("data", **job, max_length=20).out
    for words in (
        *("3 rows", "1 dropped, with no answer within max_length 20", "1 with equal answers"),
        "1 with answers that max_length makes equal",
    ):
        assert words in " ".join(out.split())
    assert any("« blue</s>»" in line and "« green</s>»" in line for line in out.splitlines())
    write_rows(path, rows[1:])
    trimtab.refuses("data", job | {"max_length": 20}, "every pair", "raise max_length")


@pytest.mark.parametrize(
    ("objective", "written", "expected"),
    [
        ("dpo", [{"messages": [ASK, YES]}], ("line 1", "chosen and rejected", "--objective sft")),
        ("reward", labelled(1), ("line 1", "chosen and rejected", "--objective kto")),
        ("kto", [{"prompt": "a", "completion": "b"}], ("line 1", "label or kto_tag")),
        ("sft", [TEXT], ("line 1", "--objective dpo", "prompt and completion")),
        ("dpo", [{"prompt": "a", "chosen": "b"}], ("line 1", '"rejected" is missing')),
        ("dpo", [TEXT, CHAT], ("line 2", "holds messages")),
        ("dpo", [{"chosen": [YES], "rejected": [NO]}], ("line 1", "has no prompt")),
        ("dpo", [CHAT | {"rejected": [ASK]}], ("line 1", '"rejected" has no message of the')),
        ("dpo", [TEXT | {"system": "be brief"}], ("line 1", '"system"')),
        ("dpo", [{"question": "a?", "chosen": "b", "rejected": "c"}], ("question=instruction",)),
        ("kto", [*labelled(1), labelled(1)[0] | {"label": 2}], ("line 2", "true or false")),
        ("reward", [TEXT | {"margin": "nan"}], ("line 1", '"margin" must be a number')),
        ("reward", [TEXT, TEXT | {"margin": 1}], ("line 2", "the first has none")),
    ],
)
def test_a_row_of_the_wrong_form(trimtab, job, tmp_path, objective, written, expected):
    job |= {"dataset_name": write_rows(tmp_path / "rows.jsonl", written), "objective": objective}
    trimtab.refuses("train", job, *expected)
    assert not job["output_dir"].exists()


@pytest.mark.parametrize(
    ("command", "changes", "expected"),
    [
        ("dpo", {"loss_type": "aot"}, "sorts a whole batch"),
        ("dpo", {"loss_type": "sigmod"}, "did you mean sigmoid"),
        ("sft", {"loss_type": "ipo"}, "--objective dpo"),
        ("dpo", {"loss_weights": [1, 2]}, "one weight for each"),
        ("dpo", {"loss_type": "exo_pair"}, "label_smoothing"),
        ("dpo", {"loss_type": "apo_zero", "f_divergence_type": "forward_kl"}, "only reverse_kl"),
        ("dpo", {"sync_ref_model": True}, "--sync_ref_model cannot be"),
        ("dpo", {"use_weighting": True}, "--use_weighting cannot be"),
        ("reward", {"packing": True}, "is for sft"),
        ("kto", {"per_device_train_batch_size": 1}, "KL term"),
        ("kto", {"objective": "dpo"}, "keep one"),
    ],
)
def test_settings_that_cannot_be_honoured(trimtab, job, command, changes, expected):
    trimtab.refuses(command, job | changes, expected)


def test_the_configs_have_trls_defaults_and_know_all_its_fields(models):
    import trl

    for ours in (DPOConfig, KTOConfig, RewardConfig):
        theirs = getattr(trl, ours.__name__)
        defaults = theirs(use_cpu=True)
        own = theirs.__annotations__.keys() - {"model_init_kwargs"}
        config = ours(**{name: getattr(defaults, name) for name in own})
        for name in own & config.to_dict().keys() - {"loss_type", "activation_offloading"}:
            assert getattr(ours(), name) == getattr(defaults, name), name
    with pytest.raises(InputError, match=r"trimtab\.DPOConfig"):
        DPOTrainer(str(models["llama"]), args=SFTConfig(), train_dataset=pairs(2))
