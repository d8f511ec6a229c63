"""Small models and data, and ways to run trimtab on them."""

import contextlib
import copy
import fcntl
import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from trimtab import cli

VOCABULARY = 331
PAD = 2
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def make_model(family, around=None, **changes):
    """Sizes leave vector tails, and no weight is left at a value that would hide a mistake.

    `around` is the config of a multimodal model, without its text_config.
    """
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 72,
        "intermediate_size": 150,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "initializer_range": 0.08,
        "pad_token_id": PAD,
    }
    if family == "llama":
        rope = LLAMA3_ROPE | {"rope_theta": 5000.0}
        shape |= {"tie_word_embeddings": True, "rope_parameters": rope, "head_dim": 20}
    if family == "gpt2":
        shape |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    torch.manual_seed(0)
    shape |= {"model_type": family} | changes
    config = AutoConfig.for_model(
        **copy.deepcopy(around | {"text_config": shape} if around else shape)
    )
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.6, 1.3)
            if name.endswith("e_score_correction_bias"):
                tensor.uniform_(-0.1, 0.1)
            if name.endswith("A_log"):  # so that some heads remember the whole row
                tensor.copy_(torch.linspace(-5, 1, len(tensor)))
    return model


def make_tokenizer():
    """Byte-level BPE that adds a begin token, as Llama's does."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["the sky is blue and the sea is green, is it not?"] * 4, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE,
    )


def random_rows(count, longest=150, vocabulary=VOCABULARY):
    """Rows of very different lengths with a masked prompt. The padding id occurs in each."""
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(vocabulary) for _ in range(rng.choice([2, 9, 33, 70, longest]))]
        ids[0] = PAD
        prompt = rng.randrange(len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def settle_rates():
    """Keeps the cached rates though the tests make the machine busy, so that runs choose alike."""
    for path in Path(os.environ["TRIMTAB_CACHE"]).glob("rates/*.json"):
        path.write_text(json.dumps(read_json(path) | {"busy": False}))


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def metrics(folder, key="loss"):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def column(folder, key):
    return [line[key] for line in metrics(folder, key)]


def weights_of(folder):
    """The bytes of a saved model or adapter."""
    files = {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}
    assert files
    return files


@contextlib.contextmanager
def claimed(folder):
    """Holds the lock that a run holds on its output folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def flags(settings):
    words = []
    for name, value in settings.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Trimtab:
    """Runs commands in this process, which spares each the import of torch."""

    def __init__(self, capfd):
        self._capfd = capfd

    def run(self, *words, **settings):
        self._capfd.readouterr()
        status = cli.main([*map(str, words), *flags(settings)])
        return Outcome(status, *self._capfd.readouterr())

    def ok(self, *words, **settings):
        outcome = self.run(*words, **settings)
        assert outcome.status == 0, outcome.err
        return outcome

    def train(self, settings, **changes):
        self.ok("train", **settings | changes)
        return Path((settings | changes)["output_dir"])

    def plan(self, must_fit=True, **settings):
        outcome = self.run("plan", "--json", **settings)
        assert outcome.status in ((0,) if must_fit else (0, 3)), outcome.err
        return json.loads(outcome.out)

    def loss(self, **settings):
        return json.loads(self.ok("eval", "--json", **settings).out)["eval_loss"]

    def rows(self, **settings):
        return [json.loads(line) for line in self.ok("data", "--json", **settings).out.splitlines()]

    def refuses(self, command, settings, *expected, status=2):
        """Checks for one message that has all the expected words."""
        outcome = self.run(command, **settings)
        assert outcome.status == status, outcome.err
        errors = [line for line in outcome.err.splitlines() if not line.startswith("note: ")]
        assert [line for line in errors if line.startswith("error: ")] == errors[:1] != []
        assert len(errors) == 1 or status == 3  # remedies have a line each
        for words in expected:
            assert words in "\n".join(errors)


# A process starts with its parent's peak, so a small parent stands between the test and the run.
_MEASURE = """
import os, subprocess, sys
child = subprocess.Popen([sys.executable, "-m", "trimtab", *sys.argv[1:]], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""
MEASURED = [sys.executable, "-c", _MEASURE]  # a trimtab that prints its peak's bytes


def check_promise(peak, rank):
    """Holds a peak against a rank's entry in plan.json, and returns what that plans."""
    planned = rank["device_bytes"] + rank["host_bytes"] + rank["runtime_bytes"]
    print(f"peak {peak / 2**20:.1f} MiB, planned {planned / 2**20:.1f} MiB")
    assert peak <= planned
    assert planned - peak <= max(0.05 * planned, 200 * 2**20)
    return planned


def train_within_plan(settings):
    """Trains in a process of its own, and checks the memory promise against the kernel's count."""
    command = [*MEASURED, "train", *flags(settings)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    peak = int(result.stdout)
    (rank,) = read_json(settings["output_dir"] / "plan.json")["ranks"]
    return peak, check_promise(peak, rank)
