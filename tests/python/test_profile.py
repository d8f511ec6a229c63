"""--profile: its counts against the model's own sizes, and its trace."""

import itertools
from collections import defaultdict

import pytest

from layouts import spread
from support import column, read_json, train_within_plan, weights_of, write_rows

# Of support.make_model's Llama.
LAYERS, HIDDEN, WIDE, HEADS, KV, VOCABULARY = 3, 72, 150, 6 * 20, 2 * 20, 331


def tracks_of(out):
    """The spans of each rank and track, by their names in the trace."""
    events = read_json(out / "profile-trace.json")["traceEvents"]
    ranks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[ranks[event["pid"]], names[event["tid"]]].append(event)
    return tracks


def end_of(span):
    return span["ts"] + span["dur"]


@pytest.mark.parametrize(
    ("steps", "counted", "traced"), [(1, [1], {1}), (6, range(2, 7), {2, 3, 4})]
)
def test_counts_follow_from_the_model_and_the_rows(trimtab, job, rows, steps, counted, traced):
    job |= {"max_steps": steps, "shuffle": False, "eval_dataset_name": job["dataset_name"]}
    printed = trimtab.ok("train", **job, profile=True, eval_steps=2).out
    (rank,) = read_json(job["output_dir"] / "profile.json")["ranks"]
    assert rank["steps"] == len(counted)

    def total(op, key):
        return sum(entry[key] for entry in rank["ops"] if entry["op"] == op)

    trained = [row for step in counted for row in rows[4 * step - 4 : 4 * step]]
    lengths = [len(row["input_ids"]) for row in trained]
    supervised = sum(label != -100 for row in trained for label in row["labels"][1:])
    weights = LAYERS * HIDDEN * (2 * HEADS + 2 * KV + 3 * WIDE)
    skipped = sum(lengths) - supervised  # after the last attention
    spared = HIDDEN * (HEADS + 3 * WIDE) * skipped
    assert total("matmul", "flops") == 6 * (weights * sum(lengths) - spared)
    assert total("head_loss", "flops") == 6 * VOCABULARY * HIDDEN * supervised
    assert total("attention", "flops") == 2 * LAYERS * HEADS * sum(n * (n + 1) for n in lengths)
    assert total("attention", "count") == LAYERS * len(counted)
    assert total("activation_backward", "bytes") == 4 * 5 * WIDE * (LAYERS * sum(lengths) - skipped)
    assert 0 < sum(entry["seconds"] for entry in rank["ops"]) <= rank["seconds"]
    assert f"matmul F32[tokens,{HIDDEN}] F32[{2 * WIDE},{HIDDEN}]'" in printed

    compute = tracks_of(job["output_dir"])["rank 0", "compute"]
    assert {span["args"]["step"] for span in compute} == traced
    assert sum(span["name"] == "attention" for span in compute) == LAYERS * len(traced)


@pytest.mark.parametrize("order", [None, "3"], ids=["threads", "a GPU's program"])
def test_it_changes_no_bit(trimtab, job, tmp_path, monkeypatch, order):
    if order:
        monkeypatch.setenv("TRIMTAB_STREAM_ORDER", order)
    job |= {"offload_param": "cpu", "offload_optimizer": "cpu"}
    plain = trimtab.train(job, output_dir=tmp_path / "plain")
    profiled = trimtab.train(job, profile=True)
    assert weights_of(plain) == weights_of(profiled)
    assert column(plain, "loss") == column(profiled, "loss")
    assert not list(plain.glob("profile*"))
    assert tracks_of(profiled)["rank 0", "copy"]


def test_the_trace_has_every_stream_of_every_rank_on_one_clock(workers, job, tmp_path):
    out = workers.train(spread(job, tmp_path, 2, 3, param="cpu", profile=True), 2)
    assert sorted(path.name for path in out.glob("*profile*")) == [
        "profile-trace.json",
        "profile.json",
    ]
    assert [rank["rank"] for rank in read_json(out / "profile.json")["ranks"]] == [0, 1]
    tracks = tracks_of(out)
    names = ("segments", "compute", "communication", "copy")
    assert set(tracks) == set(itertools.product(("rank 0", "rank 1"), names))
    for (rank, _), spans in tracks.items():
        assert all(end_of(a) <= b["ts"] + 0.01 for a, b in itertools.pairwise(spans))
        segments = tracks[rank, "segments"]
        for span in spans:
            assert any(s["ts"] <= span["ts"] and end_of(span) <= end_of(s) + 0.01 for s in segments)
    # No rank can end a collective before the other has started it.
    first, second = (tracks[rank, "communication"] for rank in ("rank 0", "rank 1"))
    assert {"all_gather", "reduce_scatter"} <= {span["name"] for span in first}
    for a, b in zip(first, second, strict=True):
        assert a["name"] == b["name"]
        if a["name"] in ("all_gather", "reduce_scatter"):
            assert max(a["ts"], b["ts"]) <= min(end_of(a), end_of(b)) + 100


def test_a_full_trace_ends_early_and_keeps_the_promise(job, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6]}] * 900)
    job |= {"dataset_name": rows, "per_device_train_batch_size": 300, "micro_batch_tokens": 2}
    train_within_plan(job | {"profile": True, "gradient_checkpointing": True})
    assert sum(map(len, tracks_of(job["output_dir"]).values())) == 2**16
    (rank,) = read_json(job["output_dir"] / "profile.json")["ranks"]
    assert [op["count"] for op in rank["ops"] if op["op"] == "head_loss"] == [600]
