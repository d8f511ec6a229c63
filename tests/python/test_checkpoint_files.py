"""The format, and what damage and a full disk do."""

import json
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from transformers import AutoConfig

from processes import train_command
from support import (
    column,
    edit_json,
    random_rows,
    read_json,
    train_within_plan,
    weights_of,
    write_rows,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"


def chained(*ranges):
    seed = 0
    for data in ranges:
        for first in range(0, len(data), 2**20):
            seed = xxhash.xxh64_intdigest(data[first : first + 2**20], seed)
    return f"{seed:016x}"


def read_as_documented(folder):
    """docs/checkpoints.md, with the safetensors and xxhash libraries."""
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == xxhash.xxh64_hexdigest(text.partition(b"\n")[2])
    assert manifest["chunk_bytes"] <= 16 * 2**20
    for document in manifest["documents"]:
        assert document["checksum"] == chained((folder / document["name"]).read_bytes())
    state = {
        f"{role}/{name}": torch.full(shape, torch.nan)
        for name, shape in manifest["tensors"].items()
        for role in ("weights", "mean", "variance")
    }
    for shard in manifest["shards"]:
        raw = (folder / shard["name"]).read_bytes()
        start = 8 + int.from_bytes(raw[:8], "little")
        header, pieces = json.loads(raw[8:start]), load_file(folder / shard["name"])
        table = pieces.pop("checksums").numpy()
        assert shard["checksum"] == chained(raw[:start], table.tobytes())
        sums = []
        for key in sorted(pieces, key=lambda key: header[key]["data_offsets"]):
            name, first, col, cols = re.fullmatch(r"(.*)@(\d+)(?::(\d+)\+(\d+))?", key).groups()
            strip = state[name][:, int(col) :][:, : int(cols)] if cols else state[name]
            flat = strip.flatten()
            flat[int(first) :][: len(pieces[key])] = pieces[key]
            strip.copy_(flat.view_as(strip))
            chunks = pieces[key].split(manifest["chunk_bytes"] // 4)
            sums += [xxhash.xxh64_intdigest(chunk.numpy().tobytes()) for chunk in chunks]
        assert sums == table.view("uint64").tolist()
    return state


@pytest.mark.parametrize(("ranks", "tensor"), [(4, 2), (3, 1)])
def test_the_format_is_as_documented(workers, job, tmp_path, ranks, tensor):
    shutil.copy(job["model_name_or_path"] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", vocab_size=50001)
    job |= {"model_name_or_path": tmp_path, "random_weights": True, "max_steps": 1, "zero_stage": 2}
    out = workers.train(job | {"max_grad_norm": 0, "tensor_parallel_size": tensor}, ranks)
    state = read_as_documented(out / "checkpoint-1")
    for name, tensor in load_file(out / "model.safetensors").items():
        assert state[f"weights/{name}"].equal(tensor)
        # After one step, AdamW's moments are (1 - 0.9) g and (1 - 0.999) g^2.
        torch.testing.assert_close(
            state[f"variance/{name}"], state[f"mean/{name}"] ** 2 / 10, atol=1e-20, rtol=1e-4
        )
    means = torch.cat(
        [tensor.flatten() for name, tensor in state.items() if name.startswith("mean/")]
    )
    assert [10 * means.double().norm().item()] == pytest.approx(column(out, "grad_norm"), rel=1e-5)


def test_a_lora_checkpoint_holds_only_what_trains(trimtab, job):
    folder = trimtab.train(job, use_peft=True) / "checkpoint-3"
    assert all("lora_" in name for name in read_as_documented(folder))
    run = read_json(folder / "manifest.json")["run"]
    assert run["settings"]["model_name_or_path"] == str(job["model_name_or_path"])
    assert "the checksum of model.norm.weight" in run["model"]


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("version", [1, 2])
def test_every_version_still_opens(trimtab, tmp_path, version, method):
    """The fixtures must never be written again: they stand for what users have stored."""
    fixture = FIXTURES / f"checkpoint-v{version}"
    checkpoint = fixture / method / "checkpoint-2"
    settings = {"config": fixture / "job.yaml", "use_peft": method == "lora"}
    out = trimtab.train(
        settings | {"output_dir": tmp_path / "out", "resume_from_checkpoint": checkpoint}
    )
    expected = read_json(fixture / "expected.json")[method]
    for key in ("loss", "grad_norm", "learning_rate"):
        assert column(out, key) == pytest.approx(expected[key], rel=1e-5)
    trimtab.ok("export", checkpoint, output_dir=tmp_path / "exported")
    (weights,) = (tmp_path / "exported").glob("*.safetensors")
    state = read_as_documented(checkpoint)
    assert all(
        tensor.equal(state[f"weights/{name}"]) for name, tensor in load_file(weights).items()
    )


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


SHARD = "state-00001-of-00002.safetensors"
DAMAGE = {
    "missing shard": (SHARD, Path.unlink, "is missing"),
    "truncated shard": (
        SHARD,
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        "is truncated",
    ),
    "altered value": (SHARD, lambda path: flip(path, -2000), "fails its checksum"),
    "altered checksum": (SHARD, lambda path: flip(path, -1), "fails its checksum"),
    "altered header": (
        SHARD,
        lambda path: flip(path, path.read_bytes().index(b"layers.1") + 7),
        "",
    ),
    "altered adapter": (
        "adapter_model.safetensors",
        lambda path: flip(path, -1),
        "fails its checksum",
    ),
    "altered version": (
        "manifest.json",
        lambda path: path.write_text(path.read_text().replace('"version": 2', '"version": 3')),
        "fails its checksum",
    ),
    "missing manifest": ("manifest.json", Path.unlink, "is missing"),
    "altered manifest": (
        "manifest.json",
        lambda path: flip(path, path.read_bytes().index(b'"step": 4') + 8),
        "fails its checksum",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_true_falls_back(workers, trimtab, job, tmp_path, damage):
    job |= {"use_peft": True, "max_steps": 4, "save_steps": 2, "zero_stage": 3}
    out = workers.train(job, 2)
    expected, losses = weights_of(out), column(out, "loss")
    name, spoil, words = DAMAGE[damage]
    spoil(out / "checkpoint-4" / name)
    named = str(out / "checkpoint-4" / name)
    trimtab.refuses("train", job | {"resume_from_checkpoint": out / "checkpoint-4"}, named, words)

    outcome = trimtab.ok(
        "train",
        **job
        | {"resume_from_checkpoint": True, "output_dir": shutil.copytree(out, tmp_path / "copy")},
    )
    assert f"checkpoint-4/{name}" in outcome.err
    assert "trying the checkpoint before it" in outcome.err
    assert "checkpoint-2, after step 2" in outcome.out
    if damage == "altered value":  # which only rank 1 reads, while rank 0 waits at a barrier
        workers.train(job | {"resume_from_checkpoint": True}, 2)
        assert (weights_of(out), column(out, "loss")) == (expected, losses)


def test_only_what_is_read_is_verified(trimtab, job, tmp_path):
    out = trimtab.train(job)
    flip(out / "checkpoint-3" / "state-00000-of-00001.safetensors", -2000)  # in a variance
    trimtab.ok("export", out / "checkpoint-3", output_dir=tmp_path / "exported")
    flip(out / "checkpoint-3" / "state-00000-of-00001.safetensors", 100_000)  # in a weight
    outcome = trimtab.run("export", out / "checkpoint-3", output_dir=tmp_path / "again")
    assert outcome.status == 2
    assert "state-00000-of-00001.safetensors was altered" in outcome.err
    assert not list((tmp_path / "again").iterdir())


def test_a_later_version_is_refused_and_not_passed_over(trimtab, job):
    out = trimtab.train(job, save_steps=1)
    edit_json(out / "checkpoint-3" / "manifest.json", version=3)
    trimtab.refuses("train", job | {"resume_from_checkpoint": True}, "version 3", "upgrade")


@pytest.mark.parametrize(("limit", "fits"), [(None, False), (2, True), (3, False)])
def test_too_little_disk_is_foreseen(trimtab, job, tmp_path, small_disk, limit, fits):
    """There is room for three and a half checkpoints, and one more is written before one goes."""
    one = trimtab.train(job, output_dir=tmp_path / "one") / "checkpoint-3"
    size = sum(path.stat().st_size for path in one.iterdir())
    job["output_dir"] = small_disk(int(3.5 * size)) / "out"
    job |= {"max_steps": 6, "save_steps": 1, "save_total_limit": limit}
    if fits:
        trimtab.train(job)
        # As after a kill between publishing a checkpoint and removing the oldest.
        shutil.copytree(one, job["output_dir"] / "checkpoint-3")
        small_disk(size // 2)
        trimtab.train(job, max_steps=8, resume_from_checkpoint=True)
    else:
        trimtab.refuses("train", job, "is free", "save_total_limit", status=3)
        assert not job["output_dir"].exists()


def test_a_disk_that_fills_leaves_earlier_checkpoints_whole(trimtab, job):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    job |= {"save_steps": 3, "save_total_limit": 1, "resume_from_checkpoint": True}
    out = trimtab.train(job)
    command = train_command(job | {"max_steps": 6, "nproc_per_node": 2})
    result = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=limit_files, check=False
    )
    assert result.returncode == 1
    (message,) = (line for line in result.stderr.splitlines() if not line.startswith("note: "))
    assert "checkpoint-6 could not be saved" in message
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["checkpoint-3"]
    assert "after step 3" in trimtab.ok("train", **job | {"max_steps": 6}).out
    assert column(out, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{}, {"use_peft": True, "lora_target_modules": "all-linear"}], ids=["full", "lora"]
)
@pytest.mark.halved
def test_saving_adds_no_memory(tmp_path, options):
    shape = {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_hidden_layers": 8,
        "vocab_size": 32000,
    }
    AutoConfig.for_model("llama", num_attention_heads=4, **shape).save_pretrained(tmp_path)
    job = options | {"model_name_or_path": tmp_path, "random_weights": True, "max_steps": 4}
    job |= {
        "dataset_name": write_rows(tmp_path / "rows.jsonl", random_rows(8)),
        "per_device_train_batch_size": 2,
    }
    never, _ = train_within_plan(job | {"output_dir": tmp_path / "never", "save_strategy": "no"})
    always, _ = train_within_plan(job | {"output_dir": tmp_path / "always", "save_steps": 1})
    assert always <= 1.01 * never
    train_within_plan(
        job
        | {
            "output_dir": tmp_path / "resumed",
            "resume_from_checkpoint": tmp_path / "always" / "checkpoint-2",
        }
    )
