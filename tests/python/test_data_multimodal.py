"""The text model of a multimodal repository: rows with media, and the processor's files."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import datasets
import pytest
from PIL import Image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

import mock_hub
from sample_rows import ALPACA, ANSWER, CHAT, QUESTION, dataset_rows, text_of
from support import CHAT_TEMPLATE, edit_json, read_json, write_rows
from trimtab import hub
from trimtab.data.saved_tokenizer import add_tokenizer
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

FORMS = [
    {"text": "a"},
    {"input_ids": [4, 5]},
    {"prompt": "a", "completion": "b"},
    {"prompt": QUESTION, "completion": ANSWER},
    {"messages": CHAT},
    ALPACA,
]
PARTS = [
    {"type": "image"},
    {"type": "image_url", "image_url": {"url": "a.png"}},
    {"type": "video", "video": "a.mp4"},
    {"type": "audio", "audio": "a.wav"},
    {"type": "input_audio", "input_audio": {"data": "AAAA"}},
    {"image": "a.png"},
]
OTHER_TEMPLATE = CHAT_TEMPLATE.replace("[", "(")


def refused(folder, tmp_path, rows, name):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(InputError, match=rf"rows.jsonl, line 2: .*--drop_fields {name}$"):
        dataset_rows(folder, dataset_name=str(path))


@pytest.mark.parametrize("row", FORMS, ids="-".join)
def test_a_column_of_media_is_refused(models, tmp_path, row):
    columns = {"images": ["a.png"], "image": "a.png", "video": "a.mp4", "pixel_values": [[0.5]]}
    for name, value in (columns | {"audio": {"path": "a.wav"}}).items():
        refused(models["llama"], tmp_path, [row | {"images": []}, row | {name: value}], name)


def test_images_that_a_dataset_holds_are_refused(models, tmp_path):
    rows = [{"messages": CHAT, "images": [Image.new("RGB", (2, 2))] * n} for n in (0, 1)]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "rows.parquet")
    for way in ({"rows": rows}, {"rows": table}, {"dataset_name": str(tmp_path / "rows.parquet")}):
        with pytest.raises(
            InputError, match=r'\d: only text is trained, but this row has "images"'
        ):
            dataset_rows(models["llama"], **way)


@pytest.mark.parametrize(
    "form",
    [
        lambda parts: {"messages": [{"role": "user", "content": parts}, *ANSWER]},
        lambda parts: {"conversations": [{"from": "gpt", "value": parts}]},
        lambda parts: {"prompt": [{"role": "user", "content": parts}], "completion": ANSWER},
        lambda parts: {"prompt": QUESTION, "completion": [{"role": "assistant", "content": parts}]},
    ],
    ids=["messages", "conversations", "prompt", "completion"],
)
def test_of_a_content_only_text_parts_are_taken(models, tmp_path, form):
    texts = [{"type": "text", "text": "the "}, {"type": "text", "text": "sky", "image": None}]
    in_parts, whole = dataset_rows(models["llama"], [form(texts), form("the sky")])
    assert in_parts == whole
    for part in PARTS:
        rows = [form(texts), form([*texts, part])]
        refused(models["llama"], tmp_path, rows, part.get("type", "image"))


def test_images_beside_a_content_are_refused(models, tmp_path):
    rows = [{"messages": CHAT}, {"messages": [QUESTION[0] | {"images": ["a.png"]}, *ANSWER]}]
    refused(models["llama"], tmp_path, rows, "images")


@pytest.fixture
def folder(models, tmp_path):
    """Only its processor has a chat template."""
    folder = shutil.copytree(models["llama"], tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    files = {
        "chat_template.json": {"chat_template": CHAT_TEMPLATE},
        "processor_config.json": {"processor_class": "LlavaProcessor", "patch_size": 7},
        "preprocessor_config.json": {"image_processor_type": "CLIPImageProcessor"},
        "video_preprocessor_config.json": {"fps": 3},
    }
    for name, keys in files.items():
        (folder / name).write_text(json.dumps(keys))
    return folder


def saved(folder, to, model_folder=None, **settings):
    save = SimpleNamespace()
    with contextlib.ExitStack() as opened:
        add_tokenizer(save, SFTConfig(**settings), folder, None, opened, model_folder)
        to.mkdir()
        for name, path in save.tokenizer.items():
            shutil.copyfile(path, to / name)
    return to


def assert_has_processor(folder, template):
    processor = AutoProcessor.from_pretrained(folder)
    assert (
        processor.chat_template == AutoTokenizer.from_pretrained(folder).chat_template == template
    )
    assert processor.patch_size == 7
    assert read_json(folder / "video_preprocessor_config.json") == {"fps": 3}
    assert not (folder / "chat_template.json").exists()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_the_tokenizer_of_a_multimodal_config(folder, family):
    AutoConfig.for_model(family).save_pretrained(folder)
    assert "text_config" in read_json(folder / "config.json")
    (row,) = dataset_rows(folder, [{"messages": ANSWER}])
    assert text_of(row) == "<s>[assistant]\nit is</s>\n"


def test_the_processors_template_is_watched_like_any_other(folder):
    before = dataset_rows(folder, [{"messages": CHAT}])
    edit_json(
        folder / "chat_template.json", chat_template="{{ strftime_now('%Y') }}" + CHAT_TEMPLATE
    )
    assert Tokenizer(folder, SFTConfig()).writes_date
    assert dataset_rows(folder, [{"messages": CHAT}]) != before
    edit_json(folder / "chat_template.json", chat_template=[1])
    with pytest.raises(InputError, match=r"chat_template\.json must be text"):
        dataset_rows(folder, [{"messages": CHAT}])


def test_the_saved_processor_has_the_template_that_was_trained_with(folder, tmp_path):
    assert_has_processor(saved(folder, tmp_path / "a"), CHAT_TEMPLATE)
    added = saved(folder, tmp_path / "b", additional_special_tokens=["<new>"])
    assert_has_processor(added, CHAT_TEMPLATE)

    edit_json(folder / "processor_config.json", chat_template=CHAT_TEMPLATE)
    (path := tmp_path / "t.jinja").write_text(OTHER_TEMPLATE)
    assert_has_processor(
        saved(folder, tmp_path / "c", chat_template_path=str(path)), OTHER_TEMPLATE
    )

    edit_json(folder / "tokenizer_config.json", chat_template=OTHER_TEMPLATE)
    assert "(assistant]" in text_of(*dataset_rows(folder, [{"messages": ANSWER}]))
    assert_has_processor(saved(folder, tmp_path / "d"), OTHER_TEMPLATE)


def test_a_tokenizer_from_elsewhere_is_saved_with_the_models_processor(models, folder, tmp_path):
    edit_json(folder / "chat_template.json", chat_template=OTHER_TEMPLATE)
    assert_has_processor(saved(models["llama"], tmp_path / "a", folder), CHAT_TEMPLATE)


def test_the_processors_files_are_downloaded(folder, monkeypatch, tmp_path):
    with mock_hub.serving_model(monkeypatch, tmp_path / "hub", "a/b", mock_hub.files_of(folder)):
        fetched = hub.open_model("a/b", None, tokenizer=True).folder
    assert_has_processor(saved(fetched, tmp_path / "a"), CHAT_TEMPLATE)


def test_results_checkpoints_and_merges_have_the_processor(trimtab, job, folder, tmp_path):
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}] * 4)
    job |= {"model_name_or_path": folder, "use_peft": True, "max_steps": 1, "save_steps": 1}
    output = trimtab.train(job)
    trimtab.ok("export", output, "--merge", output_dir=tmp_path / "merged")
    for result in (output, output / "checkpoint-1", tmp_path / "merged"):
        assert_has_processor(result, CHAT_TEMPLATE)
