"""The one definition of the settings. Flags, file keys, --help and the reference follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from trimtab.settings import mixture
from trimtab.settings import values as v
from trimtab.settings.launcher import MOST_RANKS
from trimtab.settings.presets import GPUS
from trimtab.settings.recipe import Recipe
from trimtab.settings.schedules import SCHEDULES
from trimtab.settings.traits import Trait

Reason = str | Literal[False]

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ADAMW = (
    *("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "adamw_hf", "adamw"),
    "paged_adamw_32bit",
)
ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit")
_STRATEGY = v.choice("no", "steps", "epoch")
_OFFLOAD = v.choice("none", "cpu", "nvme", no="none")


def _without_lora(c: "SFTConfig") -> Reason:
    return not c.use_peft and "use_peft is false"


def _with_total_batch(c: "SFTConfig") -> Reason:
    return c.total_train_batch_size is not None and "total_train_batch_size is given"


def _without_batches(c: "SFTConfig") -> Reason:
    has_batches = c.objective != "sft" and c.rows_per_batch == c.per_device_train_batch_size
    return not has_batches and _with_total_batch(c)


def _unless_for(*objectives: str) -> Callable[["SFTConfig"], Reason]:
    return lambda c: c.objective not in objectives and f"the objective is {c.objective}"


def _without_loss(*names: str) -> Callable[["SFTConfig"], Reason]:
    return lambda c: (
        _unless_for("dpo")(c)
        or (set(names).isdisjoint(c.loss_type or ()) and f"loss_type has no {' or '.join(names)}")
    )


def _without_dropout(c: "SFTConfig") -> Reason:
    return _without_lora(c) or (c.disable_dropout and "disable_dropout is true")


def _with_deepspeed_schedule(c: "SFTConfig") -> Reason:
    schedule = c.recipe.schedule
    return schedule is not None and f"the DeepSpeed JSON's {schedule.kind} replaces it"


def _with_constant_schedule(c: "SFTConfig") -> Reason:
    is_constant = c.lr_scheduler_type == "constant" and not c.recipe.schedule
    return is_constant and "the schedule is constant; constant_with_warmup has one"


def _without_nvme(c: "SFTConfig") -> Reason:
    settled = {"offload_optimizer", "offload_param", "activation_offloading"} <= c.given
    offloads = (c.offload_optimizer, c.offload_param, c.activation_offloading)
    return settled and "nvme" not in offloads and "nothing is offloaded to nvme"


def _without_tensor_ranks(c: "SFTConfig") -> Reason:
    settled = "tensor_parallel_size" in c.given or c.nproc_per_node == 1
    return settled and c.tensor_parallel_size == 1 and "tensor_parallel_size is 1"


def _without_evaluation(c: "SFTConfig") -> Reason:
    return not evaluates(c) and "nothing is evaluated"


def _with_test_size(c: "SFTConfig") -> Reason:
    return c.test_size is not None and "test_size chooses the evaluation rows"


def _without_tracker(name: str) -> Callable[["SFTConfig"], Reason]:
    reason = f"report_to does not name {name}"
    return lambda c: c.report_to != "all" and name not in c.report_to and reason


def _without_checkpoints(c: "SFTConfig") -> Reason:
    return c.save_strategy == "no" and not c.load_best_model_at_end and "save_strategy is no"


def _unless_by_steps(strategy: str) -> Callable[["SFTConfig"], Reason]:
    return lambda c: getattr(c, strategy) != "steps" and f"{strategy} is {getattr(c, strategy)}"


def _setting(
    default: Any,
    parse: v.Parser,
    doc: str,
    traits: Trait = Trait.NONE,
    *,
    unused: Callable[["SFTConfig"], Reason] = lambda _: False,
    section: str | None = None,
) -> Any:
    """`unused` says why other settings leave it nothing to do. `section` starts a heading."""
    about = {"parse": parse, "doc": doc, "traits": traits, "unused": unused, "section": section}
    return field(default=default, metadata=about)


@dataclass
class SFTConfig:
    """A job's settings. None means left out."""

    model_name_or_path: str | None = _setting(
        None,
        v.location,
        "A folder or hub name of a model of a known family.",
        Trait.EXPORT,
        section="Model",
    )
    model_revision: str | None = _setting(
        None, v.identifier, "The hub branch, tag or commit.", Trait.EXPORT
    )
    dtype: str = _setting(
        "float32",
        v.choice("auto", "float32", "bfloat16", "float16", **_DTYPES),
        "bfloat16 or float16 rounds frozen weights to it, and the former makes bf16 the default. "
        "With auto or float32 they keep their values.",
    )
    load_in_4bit: bool = _setting(
        False,
        v.boolean,
        "Hold the layers' frozen matrices in 4 bits. With use_peft, this is QLoRA.",
        Trait.EXPORT,
    )
    bnb_4bit_quant_type: str = _setting(
        "nf4",
        v.choice("nf4", "fp4"),
        "bitsandbytes' nf4 or fp4.",
        unused=lambda c: not c.load_in_4bit and "load_in_4bit is false",
    )
    use_bnb_nested_quant: bool = _setting(
        False,
        v.boolean,
        "Quantise the scales too, which saves 0.37 bits a weight.",
        unused=lambda c: not c.load_in_4bit and "load_in_4bit is false",
    )
    random_weights: bool = _setting(
        False, v.boolean, "Rehearse the job from config.json alone, with random weights."
    )

    dataset_name: str | None = _setting(
        None,
        v.location,
        "A JSON Lines, JSON, CSV, TSV or Parquet file, a folder, or a hub name.",
        Trait.CHOOSES_ROWS | Trait.EVALUATION,
        unused=lambda c: bool(c.datasets) and "datasets is given",
        section="Data",
    )
    datasets: list[mixture.Part] | None = _setting(
        None,
        mixture.parts,
        "A mixture: several such names, or entries with TRL's path, name, data_dir, data_files, "
        "split, columns and fraction.",
        Trait.CHOOSES_ROWS | Trait.EVALUATION | Trait.PER_NODE,
    )
    dataset_config: str | None = _setting(
        None,
        v.identifier,
        "The configuration of a hub dataset, or a subfolder of a folder.",
        Trait.CHOOSES_ROWS,
    )
    dataset_train_split: str = _setting(
        "train",
        v.identifier,
        "The split of a folder or hub dataset to train on.",
        Trait.CHOOSES_ROWS,
    )
    dataset_test_split: str = _setting(
        "test",
        v.identifier,
        "The split to evaluate on. Naming another than test turns evaluation on.",
        Trait.CHOOSES_ROWS | Trait.EVALUATION,
        unused=lambda c: _with_test_size(c) or _without_evaluation(c),
    )
    eval_dataset_name: str | None = _setting(
        None,
        v.location,
        "A file, folder or hub name of evaluation rows.",
        Trait.CHOOSES_ROWS | Trait.EVALUATION,
        unused=_without_evaluation,
    )
    test_size: float | None = _setting(
        None,
        v.count_or_fraction(),
        "Hold this many rows, or this fraction, out for evaluation, chosen by seed.",
        Trait.CHOOSES_ROWS | Trait.TOKENS | Trait.EVALUATION,
    )
    max_samples: int | None = _setting(
        None,
        v.integer(),
        "Read only the first rows of each split; applied before test_size.",
        Trait.CHOOSES_ROWS | Trait.TOKENS,
    )
    dataset_text_field: str = _setting("text", v.text, "The column of text rows.", Trait.READS_ROWS)
    dataset_columns: dict[str, str] | None = _setting(
        None,
        v.renaming,
        "Renames columns, as in question=prompt answer=completion.",
        Trait.READS_ROWS,
    )
    drop_fields: list[str] | None = _setting(
        None,
        v.module_names,
        "Columns, fields or roles of messages, or types of content, to leave out on purpose.",
        Trait.READS_ROWS,
    )
    prompt_format: str = _setting(
        "auto",
        v.prompt_format,
        "How Alpaca and Dolly rows become text: chat, alpaca, dolly, a template file, or auto, "
        "which is chat if the tokenizer has a chat template.",
        Trait.READS_ROWS | Trait.PER_NODE,
    )
    chat_template: str | None = _setting(
        None, v.template, "Jinja text that replaces the tokenizer's chat template.", Trait.TOKENS
    )
    chat_template_path: str | None = _setting(
        None,
        v.location,
        "A Jinja file that replaces the tokenizer's chat template. Or another tokenizer, by folder "
        "or hub name, which also gives its end token and its added tokens.",
        Trait.TOKENS,
    )
    eos_token: str | None = _setting(
        None, v.text, "The end token, if not the tokenizer's.", Trait.TOKENS
    )
    pad_token: str | None = _setting(
        None,
        v.text,
        "The padding token of the saved tokenizer. Training pads no row.",
        Trait.TOKENS,
    )
    additional_special_tokens: list[str] | None = _setting(
        None,
        v.tokens,
        "Tokens to add to the tokenizer; their embedding rows are trained and saved.",
        Trait.TOKENS,
    )
    completion_only_loss: bool | None = _setting(
        None,
        v.boolean,
        "Whether only the response is supervised. On for rows that have a prompt.",
        Trait.READS_ROWS,
    )
    assistant_only_loss: bool = _setting(
        False,
        v.boolean,
        "In rows of messages, supervise only the assistant's turns.",
        Trait.READS_ROWS,
    )
    response_template: str | None = _setting(
        None, v.exact_text, "In text rows, the text after which the loss starts.", Trait.READS_ROWS
    )
    max_length: int | None = _setting(
        1024,
        v.integer(2, 2**24),
        "The most tokens in a row, or in each sequence of a pair. In a file, null means no limit.",
        Trait.TOKENS | Trait.KEPT_BY_EVAL,
    )
    overlong: str = _setting(
        "truncate",
        v.choice("truncate", "drop"),
        "What happens to longer rows: truncate, or drop, the default for reward.",
        Trait.TOKENS | Trait.KEPT_BY_EVAL,
        unused=lambda c: c.max_length is None and "max_length is null",
    )
    packing: bool = _setting(
        False,
        v.boolean,
        "Let the batch size count bins of max_length tokens instead of rows.",
        Trait.TRAINING_ONLY,
    )
    shuffle: bool = _setting(
        True,
        v.boolean,
        "Shuffle each epoch; false keeps the file's order. For kto it is false, and the rows are "
        "shuffled once.",
        Trait.TRAINING_ONLY,
    )

    use_peft: bool = _setting(
        False, v.boolean, "Train LoRA adapters, not all weights.", section="LoRA"
    )
    lora_r: int = _setting(16, v.integer(1, 2**16), "The rank.", Trait.LORA, unused=_without_lora)
    lora_alpha: float = _setting(
        32,
        v.number(positive=True),
        "The scale is lora_alpha / lora_r.",
        Trait.LORA,
        unused=_without_lora,
    )
    lora_dropout: float = _setting(
        0.05,
        v.number(0, 1),
        "Dropout on each adapter's input.",
        Trait.LORA,
        unused=_without_dropout,
    )
    lora_target_modules: list[str] | str | None = _setting(
        None,
        v.modules,
        "Names of linear layers, a regular expression, or all-linear. By default PEFT's for the "
        "family, such as q_proj v_proj.",
        Trait.LORA,
        unused=_without_lora,
    )
    lora_target_parameters: list[str] | None = _setting(
        None,
        v.module_names,
        "Names of the tensors of experts and routers, such as experts.gate_up_proj, "
        "experts.down_proj and gate.weight.",
        Trait.LORA,
        unused=_without_lora,
    )
    use_rslora: bool = _setting(
        False,
        v.boolean,
        "Scale by lora_alpha / sqrt(lora_r) instead.",
        Trait.LORA,
        unused=_without_lora,
    )
    use_dora: bool = _setting(
        False,
        v.boolean,
        "Also train the length of each output's weights (DoRA).",
        Trait.LORA,
        unused=_without_lora,
    )
    lora_bias: str = _setting(
        "none",
        v.choice("none", "all", "lora_only", no="none"),
        "Which biases train too: none, all, or those of adapted layers (lora_only).",
        Trait.LORA,
        unused=_without_lora,
    )
    lora_modules_to_save: list[str] | None = _setting(
        None,
        v.module_names,
        "Modules that train whole and are saved in the adapter.",
        Trait.LORA,
        unused=_without_lora,
    )
    adapter_name_or_path: str | None = _setting(
        None, v.location, "Start from this PEFT adapter, with its LoRA settings."
    )

    objective: str = _setting(
        "sft",
        v.choice("sft", "dpo", "kto", "reward"),
        "What is minimised: sft, dpo, kto or reward.",
        Trait.TOKENS | Trait.LOSS,
        section="Objective",
    )
    loss_type: list[str] | None = _setting(
        None,
        v.words,
        "For dpo one or more of sigmoid (the default), hinge, ipo, robust, apo_zero, apo_down, "
        "sft, sigmoid_norm, exo_pair, nca_pair, bco_pair, sppo_hard, discopop and udpo. For kto, "
        "kto (the default) or apo_zero_unpaired. For sft, nll.",
        Trait.LOSS,
    )
    loss_weights: list[float] | None = _setting(
        None,
        v.numbers,
        "One for each loss_type; by default 1.",
        Trait.LOSS,
        unused=_unless_for("dpo"),
    )
    beta: float = _setting(
        0.1,
        v.number(positive=True),
        "The higher, the closer the model stays to the reference.",
        Trait.LOSS,
        unused=_unless_for("dpo", "kto"),
    )
    ref_model_name_or_path: str | None = _setting(
        None,
        v.location,
        "A model, or an adapter's folder, to be the reference in place of the starting weights.",
        unused=_unless_for("dpo", "kto"),
    )
    label_smoothing: float = _setting(
        0,
        v.number(0, 1),
        "The share of pairs whose label is taken to be wrong.",
        Trait.LOSS,
        unused=_without_loss("robust", "exo_pair", "udpo"),
    )
    ld_alpha: float | None = _setting(
        None,
        v.number(),
        "The weight of the tokens by which one answer is longer than the other.",
        Trait.LOSS,
        unused=_unless_for("dpo"),
    )
    f_divergence_type: str = _setting(
        "reverse_kl",
        v.choice("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"),
        "reverse_kl, forward_kl, js_divergence or alpha_divergence.",
        Trait.LOSS,
        unused=_unless_for("dpo"),
    )
    f_alpha_divergence_coef: float = _setting(
        0.5,
        v.number(),
        "The alpha of alpha_divergence.",
        Trait.LOSS,
        unused=lambda c: (
            _unless_for("dpo")(c)
            or (
                c.f_divergence_type != "alpha_divergence"
                and f"the divergence is {c.f_divergence_type}"
            )
        ),
    )
    discopop_tau: float = _setting(
        0.05,
        v.number(positive=True),
        "The temperature of discopop.",
        Trait.LOSS,
        unused=_without_loss("discopop"),
    )
    desirable_weight: float = _setting(
        1,
        v.number(),
        "Of the loss of rows whose label is true.",
        Trait.LOSS,
        unused=_unless_for("kto"),
    )
    undesirable_weight: float = _setting(
        1,
        v.number(),
        "Of the loss of rows whose label is false.",
        Trait.LOSS,
        unused=_unless_for("kto"),
    )
    center_rewards_coefficient: float | None = _setting(
        None,
        v.number(),
        "The weight of a loss that draws the sum of a pair's rewards to 0.",
        Trait.LOSS,
        unused=_unless_for("reward"),
    )

    per_device_train_batch_size: int = _setting(
        8,
        v.integer(1, 2**18),
        "Rows in a batch.",
        Trait.BATCH | Trait.TRAINING_ONLY,
        unused=_without_batches,
        section="Training",
    )
    gradient_accumulation_steps: int = _setting(
        1,
        v.integer(1, 2**18),
        "Batches in a step.",
        Trait.BATCH | Trait.TRAINING_ONLY,
        unused=_with_total_batch,
    )
    total_train_batch_size: int | None = _setting(
        None,
        v.integer(1, 2**36),
        "Rows in a step of all ranks, in place of the two above times the data-parallel ranks.",
        Trait.TRAINING_ONLY,
    )
    num_train_epochs: float = _setting(
        3,
        v.number(positive=True),
        "Passes over the data.",
        Trait.TRAINING_ONLY,
        unused=lambda c: c.max_steps > 0 and "max_steps is given",
    )
    max_steps: int = _setting(
        -1, v.integer(-1), "If positive, replaces num_train_epochs.", Trait.TRAINING_ONLY
    )
    learning_rate: float = _setting(
        2e-5,
        v.number(),
        "The peak learning rate. For dpo and kto 1e-6, and for reward 1e-4.",
        Trait.TRAINING_ONLY,
    )
    lr_scheduler_type: str = _setting(
        "linear",
        v.choice(*SCHEDULES),
        f"One of Transformers': {', '.join(SCHEDULES)}.",
        Trait.TRAINING_ONLY,
        unused=_with_deepspeed_schedule,
    )
    lr_scheduler_kwargs: dict[str, Any] | None = _setting(
        None,
        v.keywords,
        'That schedule\'s own arguments, as in {"min_lr_rate": 0.1}.',
        Trait.TRAINING_ONLY,
        unused=_with_deepspeed_schedule,
    )
    warmup_steps: float = _setting(
        0,
        v.count_or_fraction(zero=True),
        "Steps, or below 1 a fraction of all steps.",
        Trait.TRAINING_ONLY,
        unused=_with_constant_schedule,
    )
    optim: str = _setting(
        "adamw_torch",
        v.choice(*_ADAMW, *ADAMW_8BIT),
        "Any spelling of 32-bit AdamW, or with 8-bit state adamw_8bit, adamw_bnb_8bit or "
        "paged_adamw_8bit. Nothing is paged; see offload_optimizer.",
        Trait.TRAINING_ONLY,
        unused=lambda c: c.recipe.decay_all and "the DeepSpeed JSON's optimizer replaces it",
    )
    weight_decay: float = _setting(
        0,
        v.number(),
        "Decoupled decay; of norms and biases only with a DeepSpeed JSON's optimizer.",
        Trait.TRAINING_ONLY,
    )
    adam_beta1: float = _setting(
        0.9, v.number(0, 1), "Decay of the gradient's mean.", Trait.TRAINING_ONLY
    )
    adam_beta2: float = _setting(
        0.999, v.number(0, 1), "Decay of the gradient's variance.", Trait.TRAINING_ONLY
    )
    adam_epsilon: float = _setting(
        1e-8, v.number(1e-30), "Added to the update's denominator.", Trait.TRAINING_ONLY
    )
    max_grad_norm: float = _setting(
        1, v.number(), "Clip the gradient to this norm; 0 does not.", Trait.TRAINING_ONLY
    )
    router_aux_loss_coef: float | None = _setting(
        None,
        v.number(),
        "The weight of the loss that balances experts. By default the model's; 0 turns it off.",
        Trait.TRAINING_ONLY,
    )
    neftune_noise_alpha: float | None = _setting(
        None,
        v.number(),
        "Add uniform noise to the embeddings in training, of up to this over the root of a row's "
        "tokens times the hidden size.",
        Trait.TRAINING_ONLY,
    )
    disable_dropout: bool = _setting(
        False,
        v.boolean,
        "Turn off the model's and LoRA's dropout. True for dpo, kto and reward.",
        Trait.TRAINING_ONLY,
    )
    seed: int = _setting(
        42,
        v.integer(0, 2**32 - 1),
        "Decides the split, the order, dropout and new weights.",
        Trait.TOKENS | Trait.KEPT_BY_EVAL,
    )
    bf16: bool | None = _setting(
        None,
        v.boolean,
        "Compute in bf16, the default on a GPU that has it. The optimizer stays in fp32.",
        Trait.KEPT_BY_EVAL,
    )
    fp16: bool = _setting(
        False, v.boolean, "Compute in fp16, with dynamic loss scaling.", Trait.KEPT_BY_EVAL
    )

    device: str = _setting(
        "cpu",
        v.choice("cpu", "cuda"),
        "cpu, or cuda, the default where there is a GPU. plan takes either.",
        Trait.AUTOMATIC | Trait.DOCTOR,
        section="Memory and speed",
    )
    device_memory: int | None = _setting(
        None,
        v.size,
        "The budget of the device, such as 6GiB, with the runtime's share. On a GPU, by default "
        "what is free, less a margin.",
        Trait.PER_NODE,
    )
    host_memory: int | None = _setting(
        None,
        v.size,
        "The budget of the machine's memory. By default, what is free.",
        Trait.PER_NODE,
    )
    hardware: str | None = _setting(
        None,
        v.choice(*GPUS),
        f"The GPU to estimate speed for, and in plan its memory too: {', '.join(GPUS)}.",
    )
    network_speed: int | None = _setting(
        None,
        v.size,
        "For the estimate: what a node sends to others in a second, such as 25GB.",
        unused=lambda c: c.nnodes == 1 and "there is one node",
    )
    disk_speed: int | None = _setting(
        None,
        v.size,
        "For the estimate: what nvme_path reads or writes in a second.",
        unused=lambda c: c.nvme_path is None and "no nvme_path is given",
    )
    gradient_checkpointing: bool | int | str = _setting(
        "auto",
        v.checkpointing,
        "Recompute all layers (true), none (false), a number of them, or as few as fit (auto).",
        Trait.TRAINING_ONLY,
    )
    activation_offloading: bool | str = _setting(
        False,
        v.offloading,
        "Keep the saved inputs of recomputed layers in host memory (true), or on disk (nvme).",
        Trait.TRAINING_ONLY | Trait.AUTOMATIC,
    )
    micro_batch_tokens: int | None = _setting(
        None, v.integer(2, 2**24), "The tokens that run at once; a longer row goes in such tiles."
    )
    kernels: str = _setting(
        "auto", v.choice("auto", "aten"), "auto for the tuned kernels, or aten for the plain ones."
    )
    profile: bool = _setting(
        False, v.boolean, "Time each op of training, print a table, and write a trace for Perfetto."
    )
    poison_buffers: bool = _setting(
        False, v.boolean, "Fill dead buffers with NaN: slow, and a check of the plan."
    )

    nproc_per_node: int = _setting(
        1,
        v.integer(1, MOST_RANKS),
        "Ranks on each node; under a launcher, its number.",
        Trait.DOCTOR,
        section="Ranks",
    )
    nnodes: int = _setting(
        1,
        v.integer(1, MOST_RANKS),
        "Nodes; under a launcher, its number. `trimtab ray` asks for this many.",
        Trait.DOCTOR,
    )
    tensor_parallel_size: int = _setting(
        1,
        v.integer(1, MOST_RANKS),
        "Ranks of a node that divide each layer among them, and train the same rows.",
        Trait.AUTOMATIC,
    )
    expert_parallel_size: int = _setting(
        1,
        v.integer(1, MOST_RANKS),
        "Data-parallel ranks that divide each layer's experts among them; each has its own rows.",
        Trait.AUTOMATIC,
    )
    context_parallel_size: int = _setting(
        1,
        v.integer(1, MOST_RANKS),
        "Ranks that divide each long row among them, and count as one for the rows of a step.",
        Trait.AUTOMATIC,
    )
    sequence_parallel: bool = _setting(
        False,
        v.boolean,
        "Let a tensor group divide the tokens of the norms and residuals too.",
        Trait.AUTOMATIC,
        unused=_without_tensor_ranks,
    )
    zero_stage: int = _setting(
        0,
        v.integer(0, 3),
        "Shard nothing (0), optimizer state (1), also gradients (2), or also weights (3).",
        Trait.AUTOMATIC,
    )
    offload_optimizer: str = _setting(
        "none",
        _OFFLOAD,
        "Where optimizer state is offloaded, at any stage: none, cpu or nvme.",
        Trait.TRAINING_ONLY | Trait.AUTOMATIC,
    )
    offload_param: str = _setting(
        "none",
        _OFFLOAD,
        "Where weights are offloaded, at any stage: none, cpu or nvme.",
        Trait.AUTOMATIC,
    )
    nvme_path: str | None = _setting(
        None,
        v.location,
        "The folder for offload to nvme; naming one lets auto-fit choose that.",
        Trait.PER_NODE,
        unused=_without_nvme,
    )
    vocabulary_slices: int | None = _setting(
        None,
        v.integer(1, 2**16),
        "Cut a sharded or offloaded embedding and head into this many slices, and such experts "
        "into at least as many. It changes only memory and speed.",
    )
    ddp_timeout: float = _setting(
        1800,
        v.number(positive=True),
        "Seconds that a rank waits for other ranks or nodes to start, or to reach a collective.",
        Trait.PER_NODE | Trait.DOCTOR,
    )
    deepspeed: str | dict[str, Any] | None = _setting(
        None,
        v.location_or_object,
        "A DeepSpeed JSON: its file, or the object itself.",
        Trait.PER_NODE,
    )

    output_dir: str = _setting(
        "trainer_output",
        v.location,
        "Where the run is written.",
        Trait.TRAINING_ONLY | Trait.OUTPUT_PATH | Trait.EXPORT,
        section="Output",
    )
    run_name: str | None = _setting(
        None,
        v.text,
        "The label of the progress bar and of the reports.",
        Trait.TRAINING_ONLY | Trait.PER_NODE,
    )
    report_to: list[str] | str = _setting(
        "none",
        v.trackers,
        "Where metrics go besides metrics.jsonl: wandb, tensorboard, trackio, mlflow, or all.",
        Trait.TRAINING_ONLY,
    )
    logging_dir: str | None = _setting(
        None,
        v.location,
        "TensorBoard's folder. By default runs, in output_dir.",
        Trait.TRAINING_ONLY | Trait.OUTPUT_PATH | Trait.PER_NODE,
        unused=_without_tracker("tensorboard"),
    )
    project: str = _setting(
        "huggingface",
        v.identifier,
        "trackio's project.",
        Trait.TRAINING_ONLY,
        unused=_without_tracker("trackio"),
    )
    trackio_space_id: str | None = _setting(
        None,
        v.identifier,
        "The Space of the hub that trackio logs to, in place of this machine.",
        Trait.TRAINING_ONLY,
        unused=_without_tracker("trackio"),
    )
    logging_strategy: str = _setting(
        "steps", _STRATEGY, "When to log: no, steps or epoch.", Trait.TRAINING_ONLY
    )
    logging_steps: float = _setting(
        10,
        v.count_or_fraction(),
        "Steps, or a fraction of them.",
        Trait.TRAINING_ONLY,
        unused=_unless_by_steps("logging_strategy"),
    )
    logging_first_step: bool = _setting(False, v.boolean, "Log the first step too.")
    eval_strategy: str | None = _setting(
        None,
        _STRATEGY,
        "When to evaluate: no, steps or epoch. Unless no, there is also one at the end.",
        Trait.EVALUATION | Trait.TRAINING_ONLY,
    )
    eval_steps: float | None = _setting(
        None,
        v.count_or_fraction(),
        "Turns evaluation on. By default logging_steps.",
        Trait.EVALUATION | Trait.TRAINING_ONLY,
        unused=_unless_by_steps("eval_strategy"),
    )
    eval_on_start: bool = _setting(
        False,
        v.boolean,
        "Evaluate before the first step too.",
        Trait.EVALUATION | Trait.TRAINING_ONLY,
    )
    per_device_eval_batch_size: int = _setting(
        8,
        v.integer(),
        "Evaluation rows that are packed together; it does not change the memory.",
        Trait.KEPT_BY_EVAL,
        # A script that has handed rows over can still ask for an evaluation.
        unused=lambda c: "eval" not in c.rows_in_memory and _without_evaluation(c),
    )
    save_strategy: str = _setting(
        "steps", _STRATEGY, "When to save: no, steps or epoch.", Trait.TRAINING_ONLY
    )
    save_steps: float = _setting(
        500,
        v.count_or_fraction(),
        "Steps, or a fraction of them.",
        Trait.TRAINING_ONLY,
        unused=_unless_by_steps("save_strategy"),
    )
    save_total_limit: int | None = _setting(
        None,
        v.integer(),
        "Keep only this many checkpoints: the newest, and the best.",
        Trait.TRAINING_ONLY,
        unused=_without_checkpoints,
    )
    load_best_model_at_end: bool = _setting(
        False,
        v.boolean,
        "Save whenever the evaluation loss is the lowest yet, and end with that model.",
        Trait.TRAINING_ONLY,
    )
    resume_from_checkpoint: bool | str | None = _setting(
        None,
        v.location_or_boolean,
        "A checkpoint to go on from, or true for the newest good one in output_dir.",
        Trait.TRAINING_ONLY,
    )
    max_shard_size: int = _setting(
        2 * 10**9,
        v.size,
        "The largest file of a saved model; an adapter is one file.",
        Trait.TRAINING_ONLY | Trait.EXPORT,
    )
    save_dtype: str | None = _setting(
        None,
        v.choice("float32", "bfloat16", "float16", **_DTYPES),
        "By default the source's dtype for a model, and float32 for an adapter.",
        Trait.TRAINING_ONLY | Trait.EXPORT,
    )
    push_to_hub: bool = _setting(
        False, v.boolean, "Write a model card, and upload the result with it.", Trait.TRAINING_ONLY
    )
    hub_model_id: str | None = _setting(
        None, v.identifier, "Its repository; by default output_dir's name.", Trait.TRAINING_ONLY
    )
    hub_private_repo: bool | None = _setting(
        None,
        v.boolean,
        "Whether that is private; by default as the hub has it.",
        Trait.TRAINING_ONLY,
    )
    format: str = _setting(
        "safetensors",
        v.choice("safetensors", "gguf"),
        "What `export` writes: safetensors, or gguf for llama.cpp and Ollama.",
        Trait.EXPORT | Trait.OF_A_COMMAND,
    )
    quantization: str | None = _setting(
        None,
        v.choice("f32", "bf16", "f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"),
        "The type of a GGUF file's matrices: f32, bf16 (the default), f16, q8_0, q5_1, q5_0, q4_1 "
        "or q4_0.",
        Trait.EXPORT | Trait.OF_A_COMMAND,
    )
    use_cache: bool | None = _setting(
        None, v.boolean, "For a saved model's config.json; by default the source's value stays."
    )

    prompt: str | None = _setting(
        None,
        v.exact_text,
        "What `generate` replies to: a user's message, or without a chat template, a text's start.",
        Trait.OF_A_COMMAND,
        section="Generation",
    )
    max_new_tokens: int = _setting(
        256, v.integer(1, 2**24), "The most tokens in a reply.", Trait.GENERATION
    )
    temperature: float = _setting(
        0, v.number(), "Of sampling; 0 takes the likeliest token.", Trait.GENERATION
    )
    top_k: int = _setting(
        0, v.integer(0), "Sample among this many likeliest tokens; 0 for all.", Trait.GENERATION
    )
    top_p: float = _setting(
        1,
        v.share,
        "Sample among the fewest likeliest tokens that have this probability.",
        Trait.GENERATION,
    )
    eval_samples: int = _setting(
        0,
        v.integer(0, 1024),
        "At each evaluation, reply to this many of its rows, in samples.jsonl and the report.",
        Trait.TRAINING_ONLY,
    )

    given: frozenset[str] = frozenset()
    """The settings that the user gave. They beat every default and are never changed."""

    recipe: Recipe = field(default_factory=Recipe)
    """Follows from `deepspeed`."""

    first_reading: bool = False
    """Rows are read as they were for the checkpoints of formats 1 and 2, to resume such a run."""

    template_date: str | None = None
    """The day that a chat template takes for today, as 2025-01-31. A run keeps its first."""

    batch_rows: int | None = None
    """The rows of a batch, as an earlier run of these weights had them."""

    rows_in_memory: frozenset[str] = frozenset()
    """The splits, train and eval, whose rows a script has handed over."""

    @property
    def ranks(self) -> int:
        return self.nproc_per_node * self.nnodes

    @property
    def data_ranks(self) -> int:
        """The groups of ranks that train different rows."""
        sharing = (self.tensor_parallel_size or 1) * (self.context_parallel_size or 1)
        return max(1, self.ranks // sharing)  # a script's sizes are None until given

    @property
    def rows_per_step(self) -> int:
        rows = self.per_device_train_batch_size * self.gradient_accumulation_steps * self.data_ranks
        return self.total_train_batch_size or rows

    @property
    def rows_per_batch(self) -> int:
        """Those that share KTO's KL term, or the mean of DPO's sft loss."""
        size, total = self.per_device_train_batch_size, self.total_train_batch_size
        return self.batch_rows or (total if total and total % size else size)

    @property
    def has_reference(self) -> bool:
        return self.objective in ("dpo", "kto")

    @property
    def estimates_kl(self) -> bool:
        return self.objective == "kto" and self.loss_type == ["kto"]

    @property
    def bin_tokens(self) -> int | None:
        """With packing, the size of what a batch counts instead of rows."""
        return self.max_length if self.packing else None


SETTINGS = {name: f for name, f in SFTConfig.__dataclass_fields__.items() if f.metadata}


def settings_with(traits: Trait) -> tuple[str, ...]:
    """Those that have any of the traits."""
    return tuple(name for name, setting in SETTINGS.items() if setting.metadata["traits"] & traits)


BATCH_SETTINGS = settings_with(Trait.BATCH)
LORA_SETTINGS = settings_with(Trait.LORA)
LOSS_SETTINGS = settings_with(Trait.LOSS)


def evaluates(config: SFTConfig) -> bool:
    if config.eval_on_start or config.eval_strategy in ("steps", "epoch"):
        return True
    names_split = config.dataset_test_split != SETTINGS["dataset_test_split"].default
    return config.eval_strategy is None and bool(
        config.test_size or config.eval_dataset_name or names_split
    )
