"""Published weights of the newer families give Transformers' loss, and learn."""

import pytest
import torch

from downloads import download
from reference import load, supervised
from support import column, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.threaded]


@torch.no_grad()
def exact_loss(model, rows):
    """In float64: on OLMo 2, the fp32 loss of Transformers is itself 1e-5 away from this."""
    model, total = model.eval().double(), 0
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1].double()
        labels = torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
    return total / supervised(rows)


@pytest.mark.parametrize(
    "name", ["allenai/OLMo-2-0425-1B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_lora_learns_dolly(trimtab, public_data, tmp_path, name):
    folder = download(name, "*.json", "*.txt", "model*.safetensors")
    data = {"model_name_or_path": name, "max_length": 256}
    dolly = public_data / "datasets" / "dolly-2k.jsonl"
    rows = trimtab.rows(**data, dataset_name=dolly, max_samples=24)
    rows = [{key: row[key] for key in ("input_ids", "labels")} for row in rows]
    held = rows[:4]
    data |= {"dataset_name": write_rows(tmp_path / "rows.jsonl", rows[4:])}
    data |= {"eval_dataset_name": write_rows(tmp_path / "held.jsonl", held)}
    run = {"use_peft": True, "learning_rate": 1e-3, "per_device_train_batch_size": 2}
    run |= {"num_train_epochs": 1, "eval_on_start": True, "output_dir": tmp_path / "out"}
    out = trimtab.train(data | run)

    before, after = column(out, "eval_loss")
    theirs = exact_loss(load(folder), held), exact_loss(load(folder, out), held)
    print(f"loss {before:.6f} before and {after:.6f} after; Transformers has {theirs}")
    assert (before, after) == pytest.approx(theirs, rel=1e-5)
    assert after < before - 0.05
