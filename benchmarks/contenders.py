"""The runs behind the table of targets: for each, its rows, its settings and its figures."""

import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dpo_contenders import DpoBench
from flops import useful_flops
from harness import (
    Python,
    Row,
    Run,
    RunError,
    cores,
    lora_settings,
    random_rows,
    script,
    write_lines,
)
from turns import ESTIMATE, LOSS, PEAK, RATE, SPEED, STEP_BEGUN, STEP_DONE, Contender, Figures

BATCH = 4  # rows a rank a step
RANKS = 2
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}
QWEN2_05B = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
# Llama-3.2-1B's width, with a quarter of its layers and an eighth of its vocabulary.
WIDE = {
    "model_type": "llama",
    "vocab_size": 16000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# Qwen3.5-0.8B and gemma-3-1b, with one period of their layers, and about that share of their words.
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GEMMA_3 = {
    "model_type": "gemma3_text",
    "vocab_size": 49152,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}
# Qwen3-30B-A3B at half its width, with half its experts and four layers; then a dense model with as
# many active parameters.
EXPERTS = {
    "model_type": "qwen3_moe",
    "vocab_size": 16000,
    "hidden_size": 1024,
    "moe_intermediate_size": 384,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
AS_ACTIVE = {
    key: value for key, value in EXPERTS.items() if "moe" not in key and "expert" not in key
}
AS_ACTIVE |= {"model_type": "qwen3", "intermediate_size": 8 * 384}
ON_ATTENTION = LORA | {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
EXPERTS_IMPLEMENTATIONS = ("grouped_mm", "eager")  # batched_mm copies the weights for each token
# By their folders' names.
SHAPES = {"wide": WIDE, "Qwen3.5": QWEN3_5, "Gemma 3": GEMMA_3}
SHAPES |= {"experts": EXPERTS, "as active": AS_ACTIVE}
WIDE_TOKENS = 512  # in a row
GROWTH_ROWS, GROWTH_STEPS = 2000, 4  # of the run that is then made ten times as large

# The two ways for SFTTrainer to train BATCH rows with no padding and no recomputation.
ACCUMULATED = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": BATCH,
    "gradient_checkpointing": False,
}
PADDING_FREE = {
    "per_device_train_batch_size": BATCH,
    "gradient_checkpointing": False,
    "padding_free": True,
    "max_length": None,
}
SMALLEST = {"per_device_train_batch_size": 1, "gradient_checkpointing": True}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}
# Elements, 19 MiB: faster than Transformers' "auto" sizes, at the same peak.
BUCKET = 5_000_000


@dataclass(frozen=True)
class Sizes:
    """Steps are the timed ones, which follow an untimed first."""

    steps: int
    rank_steps: int
    long_steps: int
    long_tokens: int


@dataclass(frozen=True)
class Job:
    model: Path
    rows: list[Row]
    rows_a_step: int
    lora: dict[str, Any] | None = field(default_factory=LORA.copy)
    ranks: int = 1

    def figures(self, run: Run) -> Figures:
        if len(run.seconds) * self.rows_a_step != len(self.rows):
            raise RunError(f"it took {len(run.seconds)} steps over {len(self.rows)} rows")
        config = json.loads((self.model / "config.json").read_text())
        timed, seconds = self.rows[self.rows_a_step :], sum(run.seconds[1:])
        figures = {
            SPEED: sum(len(row["input_ids"]) for row in timed) / seconds,
            PEAK: run.peak_mib,
            LOSS: statistics.mean(run.losses),
        }
        is_plain = "linear_attention" not in config.get("layer_types", ())
        if is_plain and self.lora != ON_ATTENTION:
            flops = sum(useful_flops(config, row["labels"], self.lora) for row in timed)
            figures[RATE] = flops / seconds / 1e9
        return figures


def model_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).absolute()
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def tokenise(model: str, dataset: Path, count: int) -> list[Row]:
    """Once, so that every contender gets the very same ids and labels."""
    command = [sys.executable, "-m", "trimtab", "data", "--json", "--model_name_or_path", model]
    command += ["--dataset_name", str(dataset), "--max_samples", str(2 * count)]
    data = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = [json.loads(line) for line in data.stdout.splitlines()[:count]]
    if data.returncode or len(rows) < count:
        few = f"{dataset} has {len(rows)} rows, but the steps need {count}"
        raise RunError(data.stderr.strip().removeprefix("error: ") if data.returncode else few)
    return [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows]


def deepspeed_config(stage: int) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": BUCKET}
    if stage == 3:
        zero["stage3_prefetch_bucket_size"] = BUCKET
        zero["stage3_param_persistence_threshold"] = "auto"
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": zero,
    }


class Bench:
    def __init__(self, model: str, dataset: Path, sizes: Sizes, folder: Path, timeout: int) -> None:
        """`folder` takes the rows, the token cache and what is offloaded to disk."""
        self._model_name, self._dataset, self._sizes = model, dataset, sizes
        self._folder, self._timeout = folder, timeout
        one, two = BATCH * (sizes.steps + 1), BATCH * RANKS * (sizes.rank_steps + 1)
        rows = tokenise(model, dataset, max(one, two))
        self._one_rank = Job(model_folder(model), rows[:one], BATCH)
        self._two_ranks = Job(self._one_rank.model, rows[:two], BATCH * RANKS, ranks=RANKS)
        wide_rows = random_rows([WIDE_TOKENS] * one, WIDE["vocab_size"])
        self._wide = Job(folder / "wide", wide_rows, BATCH)
        self._deepspeed_is_built = False

    def contenders(self) -> dict[str, Contender]:
        """In the order of a round, where those that are compared lie close together."""
        lora, full = self._one_rank, replace(self._one_rank, lora=None)
        disk = {"offload_param": "nvme", "offload_optimizer": "nvme", "nvme_path": self._folder}
        host = {"offload_param": "cpu", "offload_optimizer": "cpu"}
        defaults = {"per_device_train_batch_size": BATCH}
        trl, trimtab = self._trl, self._trimtab
        pairs = (self._sizes.steps + 1, BATCH)
        dpo = DpoBench(lora.model, self._dataset, pairs, self._folder, self._timeout)
        return {
            "LoRA, TRL at its defaults": partial(trl, lora, defaults),
            "LoRA, TRL padding-free": partial(trl, lora, PADDING_FREE),
            "LoRA, TRL accumulating": partial(trl, lora, ACCUMULATED),
            "fp32 matmul, before LoRA": partial(self._matmul, "float32"),
            "LoRA, trimtab": partial(trimtab, lora),
            **self._in_bf16("LoRA", lora),
            "LoRA, trimtab offloading to cpu": partial(trimtab, lora, **host),
            "LoRA, trimtab offloading to nvme": partial(trimtab, lora, **disk),
            "QLoRA, trimtab": partial(trimtab, lora, load_in_4bit=True),
            "QLoRA, PEFT accumulating": partial(trl, lora, ACCUMULATED, quantization_config=NF4),
            "QLoRA, PEFT padding-free": partial(trl, lora, PADDING_FREE, quantization_config=NF4),
            "full, TRL accumulating": partial(trl, full, ACCUMULATED),
            "full, trimtab": partial(trimtab, full),
            "full, TRL padding-free": partial(trl, full, PADDING_FREE),
            "wide LoRA, TRL accumulating": partial(trl, self._wide, ACCUMULATED),
            "wide LoRA, TRL padding-free": partial(trl, self._wide, PADDING_FREE),
            "fp32 matmul, before wide LoRA": partial(self._matmul, "float32"),
            "wide LoRA, trimtab": partial(trimtab, self._wide),
            "bf16 matmul, before wide LoRA": partial(self._matmul, "bfloat16"),
            **self._in_bf16("wide LoRA", self._wide),
            **self._in_bf16("wide full", replace(self._wide, lora=None)),
            **self._of_family("Qwen3.5"),
            **self._of_family("Gemma 3"),
            **self._of_experts("experts LoRA", "float32"),
            **self._of_experts("experts LoRA in bf16", "bfloat16"),
            **dpo.contenders("DPO with LoRA", LORA, "float32"),
            **dpo.contenders("DPO with LoRA in bf16", LORA, "bfloat16"),
            **dpo.contenders("full DPO", None, "float32"),
            "fp32 matmul, before long rows": partial(self._matmul, "float32"),
            "long rows, trimtab": self._long_rows,
            **self._on_two_ranks("LoRA", self._two_ranks),
            **self._on_two_ranks("full", replace(self._two_ranks, lora=None)),
            **self._smallest(disk),
            "ten times the rows": partial(self._growth, 10 * GROWTH_ROWS, GROWTH_STEPS),
            "one row, repeated": partial(self._growth, GROWTH_ROWS, GROWTH_STEPS),
            "ten times the steps": partial(self._growth, GROWTH_ROWS, 10 * GROWTH_STEPS),
            "start, token cache empty": partial(self._start, warm=False),
            "start, token cache warm": partial(self._start, warm=True),
        }

    def _of_family(self, name: str) -> dict[str, Contender]:
        job = replace(self._one_rank, model=self._folder / name)
        return {
            f"{name} LoRA, TRL accumulating": partial(self._trl, job, ACCUMULATED),
            f"{name} LoRA, trimtab": partial(self._trimtab, job),
            f"{name} LoRA, TRL padding-free": partial(self._trl, job, PADDING_FREE),
            **self._in_bf16(f"{name} LoRA", job),
        }

    def _of_experts(self, name: str, dtype: str) -> dict[str, Contender]:
        job = replace(self._wide, model=self._folder / "experts", lora=ON_ATTENTION)
        dense = replace(job, model=self._folder / "as active")
        own = {"bf16": dtype == "bfloat16", "micro_batch_tokens": BATCH * WIDE_TOKENS}
        peers = {
            f"{name}, TRL {way} with {kind}": partial(
                self._trl, job, settings, dtype=dtype, experts_implementation=kind
            )
            for way, settings in {"accumulating": ACCUMULATED, "padding-free": PADDING_FREE}.items()
            for kind in EXPERTS_IMPLEMENTATIONS
        }
        return peers | {
            f"{name}, trimtab": partial(self._trimtab, job, **own),
            f"{name}, trimtab on the dense model": partial(self._trimtab, dense, **own),
        }

    def _in_bf16(self, name: str, job: Job) -> dict[str, Contender]:
        """TRL is fastest with bf16 weights, and then has no fp32 copy of those that train."""
        ways = {"accumulating": ACCUMULATED, "padding-free": PADDING_FREE}
        peers = {
            f"{name} in bf16, TRL {way}": partial(self._trl, job, settings, dtype="bfloat16")
            for way, settings in ways.items()
        }
        return {
            f"{name} in bf16, trimtab": partial(self._trimtab, job, bf16=True),
            **peers,
            f"{name} in bf16, TRL with autocast": partial(
                self._trl, job, PADDING_FREE | {"bf16": True}, dtype="bfloat16"
            ),
        }

    def _on_two_ranks(self, method: str, job: Job) -> dict[str, Contender]:
        def peers(stage: int) -> dict[str, Contender]:
            ways = {"padding-free": PADDING_FREE, "accumulating": ACCUMULATED}
            return {
                f"{method}, stage {stage}, DeepSpeed {way}": partial(
                    self._deepspeed, job, stage, settings
                )
                for way, settings in ways.items()
            }

        own = {
            f"{method}, stage {stage}, trimtab": partial(self._trimtab, job, zero_stage=stage)
            for stage in (2, 0, 3)
        }
        return peers(2) | own | peers(3)

    def _smallest(self, disk: dict[str, Any]) -> dict[str, Contender]:
        """With one row at a time, the longest sets the peak once the optimizer's state exists."""
        shortest, *_, longest = sorted(self._one_rank.rows, key=lambda row: len(row["input_ids"]))
        job = replace(self._one_rank, rows=[shortest, longest], rows_a_step=1)
        own = SMALLEST | {"micro_batch_tokens": len(longest["input_ids"])}
        return {
            "imports, trimtab": partial(self._imports, "trimtab.cli, trimtab.cli.train"),
            "smallest, trimtab": partial(self._trimtab, job, **own, **disk, vocabulary_slices=16),
            "smallest, trimtab without offload": partial(self._trimtab, job, **own),
            "imports, TRL": partial(self._imports, "trl_run"),
            "smallest, TRL in fp32": partial(self._trl, job, SMALLEST),
            "smallest, TRL in bf16": partial(self._trl, job, SMALLEST, dtype="bfloat16"),
        }

    def _python(self, ranks: int = 1, **variables: str) -> Python:
        if ranks > 1:
            threads = str(max(1, cores() // ranks))
            variables |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        return Python(self._timeout, {"TRIMTAB_CACHE": str(self._folder / "cache")} | variables)

    def _settings(self, job: Job) -> dict[str, Any]:
        """trimtab's."""
        return (lora_settings(job.lora) if job.lora else {}) | {
            "model_name_or_path": self._model_of(job),
            "dataset_name": self._rows_file(job),
            "device": "cpu",
            "nproc_per_node": job.ranks,
            "per_device_train_batch_size": job.rows_a_step // job.ranks,
            "gradient_checkpointing": False,
        }

    def _model_of(self, job: Job) -> Path:
        """A model of SHAPES is made when it is first needed, so that all get the same weights."""
        if not job.model.exists():
            arguments = (json.dumps(SHAPES[job.model.name]), self._one_rank.model, job.model)
            self._python().run(script("random_model.py", *arguments))
        return job.model

    def _rows_file(self, job: Job) -> Path:
        return write_lines(self._folder / "rows.jsonl", job.rows)

    def _trimtab(self, job: Job, **changes: Any) -> Figures:
        run = self._python(job.ranks).trimtab(self._settings(job) | changes)
        estimate = run.estimated_seconds / statistics.mean(run.seconds[1:])
        return job.figures(run) | {ESTIMATE: estimate}

    def _peer_job(self, job: Job, settings: dict[str, Any], **loading: Any) -> str:
        return json.dumps(
            {
                "model": str(self._model_of(job)),
                "rows": str(self._rows_file(job)),
                "lora": job.lora,
                "settings": settings | {"model_init_kwargs": {"dtype": "float32"} | loading},
            }
        )

    def _trl(self, job: Job, settings: dict[str, Any], **loading: Any) -> Figures:
        command = script("trl_run.py", self._peer_job(job, settings, **loading))
        report, peak = self._python().report(command)
        return job.figures(Run(**report, peak_mib=peak))

    def _deepspeed(self, job: Job, stage: int, settings: dict[str, Any]) -> Figures:
        python = self._python(job.ranks, DS_ACCELERATOR="cpu")
        if not self._deepspeed_is_built:  # or else the first peak would be a compiler's
            python.run(["-c", "from deepspeed.comm.torch import build_shm_op; build_shm_op()"])
            self._deepspeed_is_built = True
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={job.ranks}"]
        described = self._peer_job(job, settings | {"deepspeed": deepspeed_config(stage)})
        report, peak = python.report(launcher + script("deepspeed_run.py", described))
        return job.figures(Run(**report, peak_mib=peak))

    def _matmul(self, dtype: str) -> Figures:
        rates, _ = self._python().report(script("matmul_run.py", dtype))
        return {RATE: max(rates.values()), **rates}

    def _imports(self, modules: str) -> Figures:
        code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import {modules}"
        return {PEAK: self._python().run(["-c", code])}

    def _long_rows(self) -> Figures:
        """The untimed row is short: the arenas are touched before it anyway."""
        model, tokens = self._folder / "qwen2", self._sizes.long_tokens
        model.mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(QWEN2_05B))
        lengths = [min(tokens, 32)] + [tokens] * self._sizes.long_steps
        job = Job(model, random_rows(lengths, QWEN2_05B["vocab_size"]), rows_a_step=1)
        return self._trimtab(job, random_weights=True, max_length=tokens)

    def _growth(self, rows: int, steps: int) -> Figures:
        """All rows are the same, so that every step has the same work."""
        row = self._one_rank.rows[0]
        job = replace(self._one_rank, rows=[row] * rows, rows_a_step=1)
        run = self._python().trimtab(self._settings(job) | {"max_steps": steps + 1})
        return {
            SPEED: len(row["input_ids"]) / statistics.median(run.seconds[1:]),
            PEAK: run.peak_mib,
        }

    def _start(self, warm: bool) -> Figures:
        """From the model's name and the untokenised file. The empty cache becomes the warm one."""
        cache = self._folder / "start-cache"
        if warm and not cache.exists():
            self._start(warm=False)
        if not warm:
            shutil.rmtree(cache, ignore_errors=True)
        names = {"model_name_or_path": self._model_name, "dataset_name": self._dataset.absolute()}
        python = self._python(TRIMTAB_CACHE=str(cache))
        run = python.trimtab(self._settings(self._one_rank) | names | {"max_steps": 1})
        return {STEP_BEGUN: run.last_step_ended - run.seconds[0], STEP_DONE: run.last_step_ended}
