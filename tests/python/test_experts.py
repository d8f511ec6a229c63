"""Each family with experts against Transformers and PEFT, on one rank and on several."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from families import EXPERTS, by_turns, save_model, text_layers
from gradients import ONE_STEP, Gradients
from layouts import spread
from reference import SETTINGS, load, make_adapter, trainable
from support import column, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

every_model = pytest.mark.parametrize("name", EXPERTS)
both_methods = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
TENSORS = ["experts.gate_up_proj", "experts.down_proj"]
ROUTERS = {"qwen3_5_moe": ["gate.weight"], "gemma4 with experts": []}
ROUTERS |= dict.fromkeys(("gpt_oss", "granitemoe"), ["router.weight"])  # noqa: RUF024


def targets(name, base):
    """All that LoRA can be on. In the other families, all-linear means that."""
    named = {"target_parameters": TENSORS + ROUTERS[name]} if name in ROUTERS else {}
    return {"target_modules": text_layers(base)} | named


def tensors_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@pytest.fixture(scope="module")
def case(folder_of, rows, rows_file, tmp_path_factory):
    """A job's settings, and the check of its output folder."""

    @functools.cache
    def prepare(name, lora, balanced=True):
        base = folder_of(name)
        folder = tmp_path_factory.mktemp("adapter")
        adapter = make_adapter(base, folder, **targets(name, base)) if lora else None
        balance = EXPERTS[name][1].get("router_aux_loss_coef", 0) * balanced
        expected = Gradients(load(base, adapter), rows, balance=balance)
        settings = {"model_name_or_path": base, "adapter_name_or_path": adapter}
        settings |= {"dataset_name": rows_file, "router_aux_loss_coef": None if balanced else 0}
        return (
            ONE_STEP | settings,
            lambda out: expected.check(out, load(base, out) if lora else load(out)),
        )

    return prepare


@every_model
@both_methods
@pytest.mark.parametrize(("kernels", "balanced"), [("auto", True), ("aten", False)])
@pytest.mark.halved
def test_one_rank(trimtab, case, tmp_path, name, lora, kernels, balanced):
    settings, check = case(name, lora, balanced)
    changes = {"kernels": kernels, "poison_buffers": True}
    check(trimtab.train(settings | changes, output_dir=tmp_path / "out"))


@by_turns(EXPERTS, 0)
def test_offloaded_in_slices(trimtab, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    settings = settings | {"gradient_checkpointing": True, "activation_offloading": True}
    check(trimtab.train(spread(settings, tmp_path, 1, 0, "cpu", "nvme", vocabulary_slices=5)))


@by_turns(EXPERTS, 1)
def test_two_ranks_divide_the_experts(workers, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    check(workers.train(spread(settings, tmp_path, 2, 3 * lora, expert_parallel_size=2), 2))


@pytest.mark.long
@by_turns(EXPERTS, 0)
@pytest.mark.halved
def test_four_ranks_at_stage_3(workers, case, tmp_path, name, lora):
    """Two of the ranks have no row in the second round."""
    settings, check = case(name, lora)
    changes = {"expert_parallel_size": 2, "tensor_parallel_size": 1, "vocabulary_slices": 2}
    settings = spread(settings, tmp_path, 4, 3, param="cpu" if lora else "none", **changes)
    del settings["per_device_train_batch_size"]
    check(workers.train(settings | {"total_train_batch_size": 6}, 4))


@pytest.mark.long
@by_turns(EXPERTS, 1)
def test_with_a_tensor_size(workers, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    changes = {"tensor_parallel_size": 2, "sequence_parallel": (len(name) + lora) % 2 == 0}
    changes |= {"expert_parallel_size": 2, "gradient_checkpointing": lora}
    check(workers.train(spread(settings, tmp_path, 2, 1, **changes), 4))


@both_methods
def test_a_gpus_streams_in_any_order(workers, case, tmp_path, lora):
    settings, check = case("gpt_oss", lora)
    settings = settings | {
        "expert_parallel_size": 2,
        "vocabulary_slices": 2,
        "gradient_checkpointing": True,
    }
    check(workers.train(spread(settings, tmp_path, 2, 3, "cpu", "cpu"), 2, order="1"))


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_near_fp32(trimtab, case, tmp_path, name, precision):
    settings = case(name, True)[0]
    wide = trimtab.train(settings, output_dir=tmp_path / "wide")
    narrow = trimtab.train(settings | {precision: True}, output_dir=tmp_path / "narrow")
    assert column(narrow, "loss") == pytest.approx(column(wide, "loss"), rel=2e-3)
    assert column(narrow, "grad_norm") == pytest.approx(column(wide, "grad_norm"), rel=5e-2)


@both_methods
def test_a_checkpoint_resumes_on_another_expert_size(trimtab, workers, case, tmp_path, lora):
    settings = {k: v for k, v in case("mixtral", lora)[0].items() if k not in ONE_STEP}
    settings |= SETTINGS | {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 1}
    settings |= {"per_device_train_batch_size": 4, "save_dtype": "float32"}
    base = settings["model_name_or_path"]
    saved = functools.partial(load, base) if lora else load
    whole = workers.train(spread(settings, tmp_path, 2, 1, expert_parallel_size=2), 2)
    resumed = trimtab.train(
        settings, resume_from_checkpoint=whole / "checkpoint-2", output_dir=tmp_path / "resumed"
    )
    assert column(resumed, "loss")[-2:] == pytest.approx(column(whole, "loss")[-2:], rel=1e-5)
    start, end = trainable(load(base, settings["adapter_name_or_path"])), trainable(saved(whole))
    assert (trainable(saved(resumed)) - end).norm() < 1e-3 * (end - start).norm()
    trimtab.ok("export", whole / "checkpoint-4", output_dir=tmp_path / "exported")
    torch.testing.assert_close(tensors_of(tmp_path / "exported"), tensors_of(whole), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v3"])
@pytest.mark.parametrize("as_published", [False, True])
def test_experts_are_saved_as_they_came(trimtab, job, tmp_path, name, as_published):
    base = save_model(name, tmp_path / "base", save_original_format=as_published)
    job |= {"model_name_or_path": base, "max_steps": 1, "learning_rate": 1e-12}
    torch.testing.assert_close(tensors_of(trimtab.train(job)), tensors_of(base))


@every_model
def test_a_new_adapter_loads_in_peft_and_merges(trimtab, job, folder_of, rows, tmp_path, name):
    base = folder_of(name)
    job |= {"model_name_or_path": base, "use_peft": True, "learning_rate": 0.02, "max_steps": 3}
    job |= {"lora_r": 5, "lora_target_parameters": targets(name, base).get("target_parameters")}
    out = trimtab.train(job, lora_target_modules="all-linear")
    theirs = make_adapter(base, tmp_path / "theirs", **targets(name, base))
    ours, expected = ({k: v.shape for k, v in tensors_of(f).items()} for f in (out, theirs))
    assert ours == expected
    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    assert tensors_of(tmp_path / "merged").keys() == tensors_of(base).keys()
    ids = torch.tensor([rows[0]["input_ids"]])
    merged, adapted = (
        model.eval()(ids).logits for model in (load(tmp_path / "merged"), load(base, out))
    )
    torch.testing.assert_close(merged, adapted, rtol=1e-3, atol=1e-4)
    assert not merged.allclose(load(base)(ids).logits, atol=0.01)


def test_a_forced_router_drops_no_token(workers, case, rows, tmp_path):
    """All tokens go to the first three experts, which one rank has."""
    settings = case("gpt_oss", False)[0]
    base = tmp_path / "forced"
    save_model("gpt_oss", base)
    tensors = load_file(base / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("router.bias"):
            tensor[:3] += 6
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    settings = spread(settings, tmp_path, 2, 0, expert_parallel_size=2)
    even = workers.train(settings | {"output_dir": tmp_path / "even"}, 2)
    forced = workers.train(settings | {"model_name_or_path": base}, 2)
    Gradients(load(base), rows, balance=0.3).check(forced, load(forced))
    assert column(forced, "expert_load_busiest") == pytest.approx([4])
    assert column(forced, "expert_load_idlest") == [0]
    assert column(even, "expert_load_busiest")[0] < 3.9


def test_the_report_draws_the_load(trimtab, job, folder_of, tmp_path):
    out = trimtab.train(job, model_name_or_path=folder_of("mixtral"), max_steps=2, logging_steps=1)
    assert all(loss > 1 for loss in column(out, "aux_loss"))
    trimtab.ok("report", out)
    assert "Load of the experts" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("mixtral", {"expert_parallel_size": 3, "nproc_per_node": 6}, "here it can be 1 or 2"),
        ("qwen3", {"expert_parallel_size": 2, "nproc_per_node": 2}, "has no experts"),
        ("qwen3", {"router_aux_loss_coef": 0.1}, "has no experts"),
        ("deepseek_v3", {"router_aux_loss_coef": 0.1}, "has no balancing loss"),
        ("qwen3_moe", {"lora_target_modules": "up_proj"}, "both or neither"),
        ("qwen3_moe", {"lora_target_modules": "all-linear", "lora_dropout": 0.1}, "set it to 0"),
        ("gpt_oss", {"lora_target_parameters": "up_proj"}, "experts.gate_up_proj"),
    ],
)
def test_what_cannot_be_is_refused(trimtab, folder_of, name, settings, words):
    settings = settings | {"model_name_or_path": folder_of(name), "use_peft": True}
    trimtab.refuses("plan", settings, words)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("mixtral", {"num_local_experts": 2**20}),
        ("deepseek_v3", {"n_group": 5}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}),
    ],
)
def test_a_config_that_is_not_honoured_is_refused(trimtab, folder_of, tmp_path, name, changes):
    config = read_json(folder_of(name) / "config.json") | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    trimtab.refuses("plan", {"model_name_or_path": tmp_path}, *changes)
