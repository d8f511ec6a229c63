"""The benchmark's arithmetic and bookkeeping. Nothing here is timed."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import targets
import verdicts
from contenders import LORA, Bench, Sizes
from flops import useful_flops
from harness import Python, RunError
from support import make_model
from turns import LOSS, PEAK, SPEED, STEP_BEGUN, Results, take_turns

pytestmark = pytest.mark.threaded


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("modules", [None, "all-linear", ["q_proj", "k_proj", "v_proj"]])
def test_flops_against_torchs_counter(family, modules):
    model = make_model(family, attn_implementation="eager")
    config = model.config.to_dict()
    lora = modules and LORA | {"r": 5, "target_modules": modules}
    if lora:
        model = get_peft_model(model, LoraConfig(**lora))
    ids, tokens = list(range(3, 21)), 17  # the last id predicts nothing
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.tensor([ids[:tokens]])).logits.sum().backward()
    counts = counter.get_flop_counts()
    rotary = sum(sum(each.values()) for name, each in counts.items() if name.endswith("rotary_emb"))
    squares = counts["Global"][torch.ops.aten.bmm] - rotary  # attention, with no mask
    linear = counter.get_total_flops() - squares - rotary
    assert useful_flops(config, ids, lora) == linear + squares * (tokens + 1) // (2 * tokens)


def test_flops_of_a_masked_prompt_by_hand():
    config = {"hidden_size": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"intermediate_size": 5, "vocab_size": 7, "num_hidden_layers": 2}
    # Positions 0 to 2 are read, and only the last of them is scored.
    key_value, the_rest, head = 2 * 4 * 2, 2 * 4 * 4 + 3 * 4 * 5, 4 * 7
    weights = 3 * (key_value + the_rest) + (3 * key_value + the_rest) + head
    pairs = (1 + 2 + 3) + 3
    assert useful_flops(config, [-100, -100, -100, 6, -100], None) == 6 * weights + 12 * 4 * pairs
    assert useful_flops(config, [6, -100], None) == 0


def test_a_failure_loses_nothing_and_only_it_is_run_again(tmp_path):
    calls = []

    def contender(name, code):
        def run():
            calls.append(name)
            return {PEAK: Python(timeout=60).run(["-c", code])}

        return run

    path = tmp_path / "results.jsonl"
    steady = {"steady": contender("steady", "pass"), "slow": contender("slow", "pass")}
    take_turns({"frail": contender("frail", "1 / 0")} | steady, 2, Results(path), once={"slow"})
    assert calls == ["frail", "steady", "slow", "frail", "steady"]
    assert "ZeroDivisionError" in path.read_text()
    assert len(Results(path).failures()) == 2

    calls.clear()
    take_turns({"frail": contender("frail", "pass")} | steady, 2, Results(path), once={"slow"})
    assert calls == ["frail", "frail"]
    assert Results(path).failures() == []


def test_a_run_that_hangs_fails():
    with pytest.raises(RunError, match="timeout"):
        Python(timeout=1).run(["-c", "import time; time.sleep(600)"])


def results_of(figure, loss_of_trimtab=2.0, **values):
    results = Results()
    for name, each in values.items():
        for number, value in enumerate(each, 1):
            loss = loss_of_trimtab if "trimtab" in name else 2.0
            results.add(contender=name, round=number, figures={figure: value, LOSS: loss})
    return results


def test_speed_is_held_against_the_fastest_peer_round_by_round():
    goal = verdicts.TARGETS["lora"].goals[0]
    speeds = {"LoRA, trimtab": [200, 300, 190], "LoRA, TRL padding-free": [50, 50, 50]}
    assert goal.cells(results_of(SPEED, **speeds))[2] == "met"
    assert goal.cells(results_of(SPEED, 2.1, **speeds))[2] == "void: the losses differ"
    speeds["LoRA, TRL accumulating"] = [80, 200, 100]
    expected = ["1.90x (1.50x to 2.50x)", "2.0000, 2.0000", "missed"]
    assert goal.cells(results_of(SPEED, **speeds)) == expected
    assert goal.cells(results_of(SPEED, **{"LoRA, trimtab": [200]}))[2] == "not measured"


def test_peaks_are_taken_above_the_imports_against_the_smallest_peer():
    peaks = {"imports, trimtab": [200], "smallest, trimtab": [500], "imports, TRL": [400]}
    peaks |= {"smallest, TRL in fp32": [1400], "smallest, TRL in bf16": [900]}
    either, fp32, _ = (
        goal.cells(results_of(PEAK, **peaks)) for goal in verdicts.TARGETS["smallest"].goals
    )
    assert (either[0], either[2], fp32[0], fp32[2]) == ("0.60x", "missed", "0.30x", "met")


@pytest.mark.long
def test_the_targets_name_the_contenders_that_exist(models, rows_file, tmp_path):
    bench = Bench(str(models["llama"]), rows_file, Sizes(1, 1, 1, 8), tmp_path, timeout=60)
    goals = [goal for target in verdicts.TARGETS.values() for goal in target.goals]
    contenders = bench.contenders()
    assert {name for goal in goals for name in goal.contenders} == set(contenders)
    assert set(contenders) > targets.SLOWER | targets.ONCE
    assert contenders["start, token cache empty"]()[STEP_BEGUN] > 0
