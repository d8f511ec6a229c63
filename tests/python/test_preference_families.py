"""A pair's shared prompt, and the score head, in each family against autograd."""

import functools

import pytest
import torch

from families import EXPERTS, MODELS, by_turns, text_layers
from layouts import spread
from preferences import (
    ONE_DPO_STEP,
    ONE_STEP_OF_PAIRS,
    DpoGradients,
    RewardGradients,
    balance_of,
    has_scorer,
    load_scorer,
    pairs_of_ids,
)
from reference import load, make_adapter
from support import read_json, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# One for each way in which a sequence's tokens meet.
MIXERS = ["gemma2", "gemma4", "qwen3_5", "lfm2", "gpt_oss", "deepseek_v3"]


@pytest.fixture(scope="module")
def pairs_file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", pairs_of_ids())


@pytest.fixture(scope="module")
def case(folder_of, pairs_file, tmp_path_factory):
    @functools.cache
    def prepare(name, lora):
        base, folder = folder_of(name), tmp_path_factory.mktemp("adapter")
        adapter = make_adapter(base, folder, target_modules=text_layers(base)) if lora else None
        expected = DpoGradients(load(base, adapter), pairs_of_ids(), balance_of(base))
        settings = {"model_name_or_path": base, "adapter_name_or_path": adapter}
        return (
            ONE_DPO_STEP | settings | {"dataset_name": pairs_file, "poison_buffers": True},
            lambda out: expected.check(out, load(base, out) if lora else load(out)),
        )

    return prepare


@by_turns(MODELS | EXPERTS, 0)
def test_dpo(trimtab, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    check(trimtab.train(settings, output_dir=tmp_path / "out"))


@by_turns(MIXERS, 1)
def test_dpo_recomputed_by_aten(trimtab, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    changes = {"kernels": "aten", "gradient_checkpointing": True, "activation_offloading": True}
    check(trimtab.train(spread(settings, tmp_path, 1, 0, "cpu", "nvme", **changes)))


@by_turns(MIXERS, 0)
def test_dpo_in_a_tensor_group(workers, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    layout = {"tensor_parallel_size": 2, "sequence_parallel": True, "output_dir": tmp_path / "out"}
    check(workers.train(settings | layout, 2))


@pytest.mark.parametrize("layout", [{"zero_stage": 3}, {"expert_parallel_size": 2}], ids=str)
def test_dpo_with_experts_on_two_ranks(workers, case, tmp_path, layout):
    settings, check = case("qwen3_moe", False)
    ranks = {"total_train_batch_size": 6, "output_dir": tmp_path / "out"}
    check(workers.train(settings | ranks | layout, 2))


@pytest.mark.parametrize("name", MODELS | EXPERTS)
def test_a_reward_model_loads_in_transformers(trimtab, folder_of, pairs_file, tmp_path, name):
    base = folder_of(name)
    job = ONE_STEP_OF_PAIRS | {"model_name_or_path": base, "dataset_name": pairs_file}
    job |= {"objective": "reward", "center_rewards_coefficient": 0.1, "poison_buffers": True}
    out = trimtab.train(job, output_dir=tmp_path / "out")
    assert read_json(out / "config.json")["architectures"][0].endswith("SequenceClassification")
    if has_scorer(base):
        start = load_scorer(base)
        torch.manual_seed(42)  # anew, as Transformers draws for a tower first
        start.score.weight.data.normal_(std=0.08)
        RewardGradients(start, pairs_of_ids()).check(out, load_scorer(out))
    else:  # Transformers has no such class for this family
        rows = {"dataset_name": pairs_file, "objective": "reward"}
        assert trimtab.loss(model_name_or_path=out, **rows) != trimtab.loss(
            model_name_or_path=base, **rows
        )
