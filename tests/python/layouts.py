"""Jobs that are spread over ranks, and their check against one rank."""

import functools
import itertools

import pytest

import reference
from reference import SETTINGS, load, make_adapter
from support import column, flags, write_rows
from trimtab import cli

ROWS_A_STEP = 6


def covering(layouts):
    """Greedily, until every value of each option has met every value of each other."""
    pairs = {layout: set(itertools.combinations(enumerate(layout), 2)) for layout in layouts}
    unmet = set().union(*pairs.values())
    while unmet:
        best = max(layouts, key=lambda layout: len(pairs[layout] & unmet))
        unmet -= pairs[best]
        yield best


def parametrize_layouts(metafunc, options):
    if "layout" in metafunc.fixturenames:
        layouts = list(itertools.product(*options.values()))
        if not metafunc.config.getoption("all_layouts"):
            layouts = sorted(covering(layouts))
        metafunc.parametrize("layout", layouts, ids=lambda layout: "-".join(map(str, layout)))


def against_one_rank(models, rows, rows_file, tmp_path_factory, **changes):
    """A job's settings, and a check of an output folder against its run on one rank."""

    @functools.cache
    def run(family, method):
        folder = tmp_path_factory.mktemp("one-rank")
        base, adapter = models[family], None
        if method == "lora":
            targets = ".*_proj|lm_head" if family == "qwen2" else "all-linear"
            adapter = make_adapter(base, folder / "start", target_modules=targets, lora_dropout=0.2)
        settings = SETTINGS | {
            "model_name_or_path": base,
            "adapter_name_or_path": adapter,
            "dataset_name": rows_file,
            "eval_dataset_name": write_rows(folder / "held.jsonl", rows[:7]),
            "per_device_eval_batch_size": 2,
            "gradient_accumulation_steps": 1,
            "per_device_train_batch_size": ROWS_A_STEP,
            "output_dir": folder / "out",
            **changes,
        }
        assert cli.main(["train", *flags(settings)]) == 0
        saved = functools.partial(load, base) if adapter else load
        expected = reference.Run(
            *(column(folder / "out", key) for key in ("loss", "grad_norm", "learning_rate")),
            reference.trainable(load(base, adapter)),
            reference.trainable(saved(folder / "out")),
        )

        def check(out):
            expected.check(out, saved(out))
            for key in ("eval_loss", "tokens"):
                assert column(out, key) == pytest.approx(column(folder / "out", key), rel=1e-5)

        return settings, check

    return run


def spread(settings, tmp_path, ranks, stage, optimizer="none", param="none", **changes):
    return settings | {
        "per_device_train_batch_size": settings["per_device_train_batch_size"] // ranks,
        "zero_stage": stage,
        "offload_optimizer": optimizer,
        "offload_param": param,
        "nvme_path": tmp_path if "nvme" in (optimizer, param) else None,
        "output_dir": tmp_path / f"{stage}-{optimizer}-{param}",
        "poison_buffers": True,
        **changes,
    }
