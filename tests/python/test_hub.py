"""Models on the hub: why one cannot be had, and a cache that holds only a part of it."""

import errno
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, file_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import mock_hub
from reference import make_adapter
from support import make_model
from trimtab import hub
from trimtab.api import loaded_model
from trimtab.errors import InputError, TrimtabError

NAME = "owner/model"
ADVICE = ("ask for access", "hf auth login", "check the name", "model_revision", "the network")
ADVICE += ("HF_HUB_OFFLINE", "try again later", "HF_HUB_CACHE")


class Served:
    def __init__(self, files, cache):
        self.files, self.cache = files, cache
        self.refusal, self.refused, self.asked = None, "", []

    def refuse(self, path):
        self.asked.append(path)
        return self.refusal if self.refused in path else None

    def cached_one_by_one(self, *names):
        """As Transformers fills the cache, with no list of the commit's files."""
        for name in names:
            huggingface_hub.hf_hub_download(NAME, name)
        shutil.rmtree(self.cache / "models--owner--model" / "trees", ignore_errors=True)


@pytest.fixture
def served(models, monkeypatch, tmp_path):
    served = Served(mock_hub.files_of(models["llama"]), tmp_path / "hub")
    with mock_hub.serving_model(monkeypatch, served.cache, NAME, served.files, served.refuse):
        yield served


@pytest.fixture
def go_offline(monkeypatch):
    def go():
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    return go


def refused(reason, *advice, name=NAME, revision=None, tokenizer=False, kind=InputError):
    with pytest.raises(kind, match=reason) as caught:
        hub.open_model(name, revision, tokenizer).weight_files(fetch=True)
    assert {words for words in ADVICE if words in str(caught.value)} == set(advice)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("where", "refusal", "reason", "advice"),
    [
        ("/resolve/", (401, "GatedRepo"), "is gated", ["ask for access", "hf auth login"]),
        (".safetensors", (403, "GatedRepo"), "is gated", ["ask for access"]),
        ("", (401, "RepoNotFound"), "no such repository", ["check the name", "hf auth login"]),
        ("/v2", (404, "RevisionNotFound"), "has no revision v2", ["model_revision"]),
        ("", (503, "Down"), "503", ["try again later"]),
        ("", (403, "Forbidden"), "403 Forbidden", []),
    ],
    ids=str,
)
def test_a_refusal_keeps_its_reason(served, where, refusal, reason, advice):
    served.refusal, served.refused = refusal, where
    refused(reason, *advice, revision="v2")


def test_a_name_that_no_repository_can_have(served):
    refused("neither a folder nor", "check the name", name="my model")


def test_offline(served, go_offline):
    go_offline()
    refused("HF_HUB_OFFLINE is set", "HF_HUB_OFFLINE")


def test_a_hub_that_does_not_answer(monkeypatch, tmp_path):
    with mock_hub.serving_model(monkeypatch, tmp_path, NAME, {}) as address:
        pass
    refused(f"{address} cannot be reached .*refused", "the network")


def test_a_full_disk(served, monkeypatch):
    def write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", write)
    refused(f"{served.cache}: No space left", "HF_HUB_CACHE", kind=TrimtabError)


def test_what_the_cache_lacks_is_not_said_to_be_absent(served, go_offline, capsys):
    served.cached_one_by_one("tokenizer.json")
    served.refusal = (401, "RepoNotFound")
    refused("config.json is needed, but .* private", "check the name", "hf auth login")

    served.refusal = None
    served.cached_one_by_one("config.json")
    go_offline()
    refused("tokenizer_config.json is needed", "HF_HUB_OFFLINE", tokenizer=True)
    refused("model.safetensors is needed", "HF_HUB_OFFLINE")
    assert "taken to have no generation_config.json" in capsys.readouterr().err


def test_a_cache_that_transformers_filled_serves_offline(served, go_offline, capsys):
    served.cached_one_by_one(*served.files)
    go_offline()
    (path,) = hub.open_model(NAME, None, True).weight_files(fetch=True)
    assert load_file(path)
    assert "note:" not in capsys.readouterr().err


def test_the_commit_decides_which_weights_count_and_not_the_cache(served, tmp_path):
    make_model("qwen2").save_pretrained(tmp_path / "old", max_shard_size="300KB")
    older = mock_hub.files_of(tmp_path / "old")
    served.files |= {name: data for name, data in older.items() if name.startswith("model")}
    served.files["pytorch_model.bin"] = b"never read"
    served.cached_one_by_one(*served.files.keys() - {"model.safetensors"})
    model = hub.open_model(NAME, None, False)
    with pytest.raises(InputError):
        model.weight_files(fetch=False)
    assert model.weight_files(fetch=True) == [str(model.folder / "model.safetensors")]
    assert len(model.commit) == 40


def test_bin_files_on_the_hub(served, models, tmp_path):
    adapter = make_adapter(models["llama"], tmp_path / "adapter")
    weights = load_file(models["llama"] / "model.safetensors")
    factors = load_file(adapter / "adapter_model.safetensors")
    del served.files["model.safetensors"]
    served.files["adapter_config.json"] = (adapter / "adapter_config.json").read_bytes()
    served.files[hub.ORIGIN] = b"{}"
    for name, tensors in {"pytorch_model.bin": weights, "adapter_model.bin": factors}.items():
        torch.save(tensors, tmp_path / name)
        served.files[name] = (tmp_path / name).read_bytes()

    (path,) = hub.open_model(NAME, None, False).weight_files(fetch=True)
    torch.testing.assert_close(load_file(path), weights, rtol=0, atol=0)
    assert not any("adapter_model" in path for path in served.asked)
    opened = hub.open_adapter(NAME)
    torch.testing.assert_close(load_file(opened.adapter_file()), factors, rtol=0, atol=0)
    assert (opened.folder / hub.ORIGIN).is_file()


def test_the_commit_of_a_loaded_model(served, tmp_path):
    first = hub.open_model(NAME, None, False)
    first.weight_files(fetch=True)
    model = AutoModelForCausalLM.from_pretrained(first.folder, dtype=torch.bfloat16)
    model.name_or_path = NAME

    make_model("llama", initializer_range=0.05).save_pretrained(tmp_path / "newer")
    served.files |= mock_hub.files_of(tmp_path / "newer")
    second = hub.open_model(NAME, None, False)
    second.weight_files(fetch=True)
    assert loaded_model.commit_of(model) == first.commit != second.commit
    model.model.norm.weight.data *= 2
    assert loaded_model.commit_of(model) is None
