"""push_to_hub, against a local server."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from mock_hub import files_of, serving_model
from preferences import pairs
from support import read_json, weights_of, write_rows
from trimtab import InputError, SFTConfig, SFTTrainer, TrimtabError
from trimtab.cli import publish
from trimtab.hub import card

NAME, TOKEN = "me/tuned", "hf_" + "x" * 34


class Hub:
    def __init__(self):
        self.files, self.state, self.refused = {}, {"token": TOKEN}, {}

    def refuse(self, path):
        return next(((status, "") for word, status in self.refused.items() if word in path), None)

    def download(self, folder):
        folder.mkdir()
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        return folder

    def holding(self, text):
        return [name for name, content in self.files.items() if str(text).encode() in content]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    with serving_model(
        monkeypatch, tmp_path / "hub", NAME, hub.files, hub.refuse, state=hub.state
    ) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        yield hub


def test_the_command_line_uploads_the_result_alone(trimtab, job, hub, tmp_path):
    hub.files |= {"model-00001-of-00002.safetensors": b"earlier", "LICENSE": b"kept"}
    out = job["output_dir"] = tmp_path / "tuned"
    out.mkdir()
    (out / "notes.txt").write_text("private")
    trimtab.train(job, push_to_hub=True, hub_private_repo=True, save_steps=1, test_size=4)

    assert (hub.state["private"], len(hub.state["commits"])) == (True, 1)
    assert hub.files.keys() == {
        *("LICENSE", "README.md", "config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "trimtab.json"),
    }
    assert hub.holding(tmp_path.parent) == hub.holding(TOKEN) == []
    assert hub.files["README.md"] == (out / "README.md").read_bytes()
    about = ModelCard.load(out / "README.md")
    assert (about.data.library_name, about.data.base_model) == ("transformers", None)
    assert f'from_pretrained("{NAME}")' in about.text
    assert "`last eval_loss`" in about.text
    ours, theirs = (AutoModelForCausalLM.from_pretrained(name) for name in (out, NAME))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_an_adapter_loses_its_local_paths_and_still_loads(trimtab, job, hub, tmp_path, models):
    rows = write_rows(tmp_path / "pairs.jsonl", pairs(8))
    reference = shutil.copytree(models["llama"], tmp_path / "reference")
    job |= {"objective": "dpo", "dataset_name": rows, "ref_model_name_or_path": reference}
    out = trimtab.train(job, use_peft=True, push_to_hub=True, hub_model_id=NAME)
    assert hub.holding(tmp_path.parent) == []
    assert read_json(out / "adapter_config.json")["base_model_name_or_path"] == str(models["llama"])
    fetched = hub.download(tmp_path / "fetched")
    named = {name: job[name] for name in ("model_name_or_path", "ref_model_name_or_path")}
    losses = [
        trimtab.ok("eval", own, "--json", dataset_name=rows, **named) for own in (out, fetched)
    ]
    assert json.loads(losses[0].out) == json.loads(losses[1].out)


@pytest.mark.parametrize(
    ("trouble", "settings", "expected"),
    [
        ({"token": "another"}, {}, "hf auth login"),
        ({"private": False}, {"hub_private_repo": True}, "exists and is public"),
        ({"preupload": 403}, {}, "does not let you write"),
        ({}, {"hub_model_id": "a/b/c"}, "cannot be a repository's name"),
    ],
)
def test_what_can_be_checked_before_training(trimtab, job, hub, trouble, settings, expected):
    (hub.refused if "preupload" in trouble else hub.state).update(trouble)
    trimtab.refuses("train", job | {"push_to_hub": True, "hub_model_id": NAME} | settings, expected)
    assert not job["output_dir"].exists()
    assert hub.files == {}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_failed_upload_loses_nothing(trimtab, job, hub, ranks):
    hub.refused["commit"] = 400
    out = job["output_dir"]
    job |= {"push_to_hub": True, "hub_model_id": NAME, "nproc_per_node": ranks}
    trimtab.refuses("train", job, f"saved in {out}", f"trimtab.cli.publish {out}", status=1)
    hub.refused.clear()
    publish.again([str(out)])
    assert weights_of(out).items() <= hub.files.items()


def test_a_script_uploads_with_its_own_token(models, rows, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another")
    out = tmp_path / "out"
    args = SFTConfig(out, max_steps=1, push_to_hub=True, hub_model_id="tuned", hub_token=TOKEN)
    trainer = SFTTrainer(models["llama"], args, train_dataset=rows, peft_config=LoraConfig())
    with pytest.raises(InputError, match="call train first"):
        trainer.push_to_hub()
    hub.refused["commit"] = 400
    with pytest.raises(TrimtabError, match=r"is saved in .*push_to_hub\(\) tries again"):
        trainer.train()
    hub.refused.clear()
    trainer.create_model_card(model_name="<b>x</b>", dataset_name="some/rows", tags="mine")
    trainer.model.config.save_pretrained(out)
    assert "/commit/" in trainer.push_to_hub("Second try")

    assert (trainer.hub_model_id, hub.state["commits"]) == (NAME, ["Second try"])
    assert weights_of(out).items() <= hub.files.items()
    assert "config.json" not in hub.files
    about = ModelCard(hub.files["README.md"].decode())
    assert (about.data.datasets, about.data.tags) == (["some/rows"], ["trimtab", "sft", "mine"])
    assert "<b>" not in about.text
    assert not [p for p in out.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]


def test_a_card_names_what_is_on_the_hub_and_spares_a_readme(tmp_path, capsys):
    cached = f"{tmp_path}/models--some--base/snapshots/{'0' * 40}"
    parts = [{"path": "some/rows"}, {"path": str(tmp_path)}, {"path": "json", "data_files": "a"}]
    settings = {"model_name_or_path": cached, "datasets": parts, "micro_batch_tokens": 8}
    (tmp_path / "training_config.json").write_text(json.dumps(settings))
    about = ModelCard(text := card.text(tmp_path, NAME))
    assert (about.data.base_model, about.data.datasets) == ("some/base", ["some/rows"])
    (tmp_path / "README.md").write_text("mine")
    card.save(tmp_path, text)
    assert files_of(tmp_path)["README.md"] == b"mine"
    assert "is not trimtab's" in capsys.readouterr().err
