"""A job of a few seconds that takes a device through all its arenas, streams and phases."""

import json
import random
import tempfile

from trimtab.data.row_file import Tokens, write_row
from trimtab.engine import engine
from trimtab.host import scratch

_VOCABULARY = 1000
_CONFIG = {
    "model_type": "qwen2",
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
}
_LENGTHS = (150, 97, 31, 2, 64, 120, 9, 77)


def losses(target: engine.Target, dtype: engine.DType, offloaded: bool) -> list[float]:
    """Of each step, and of an evaluation. Dead buffers are poisoned."""
    job = engine.fit_job(_job_settings(target, dtype, offloaded), engine.Budget())
    run = engine.RunSettings()
    run.batch_size, run.max_steps, run.learning_rate, run.poison = 4, 4, 1e-3, True
    found: list[float] = []
    events = engine.Events()
    events.on_step = lambda report: found.append(report.loss)
    events.on_evaluating = lambda _done, _rows: None
    events.on_evaluated = lambda _step, loss: found.append(loss)
    events.should_stop = lambda: False

    with (
        scratch.Folder() as folder,
        tempfile.NamedTemporaryFile(dir=folder) as file,
        tempfile.NamedTemporaryFile(dir=folder) as disk,
    ):
        draw = random.Random(0)
        for length in _LENGTHS:
            ids = [draw.randrange(100) for _ in range(length)]
            write_row(file.file, Tokens(ids, ids))  # type: ignore[arg-type]
        file.flush()
        rows = engine.RowFile(file.name, _VOCABULARY)
        seat = engine.Seat([None] * 4, engine.ArenaFiles("", disk.name, ""))
        weights = engine.WeightSource(_model_settings(), [], [])
        engine.Session(job, weights, run, seat, None).train(engine.Sampler(rows, run), rows, events)
    return found


def _model_settings() -> engine.ModelSettings:
    settings = engine.ModelSettings()
    settings.config = json.dumps(_CONFIG)
    return settings


def _job_settings(
    target: engine.Target, dtype: engine.DType, offloaded: bool
) -> engine.JobSettings:
    settings = engine.JobSettings()
    settings.model, settings.target, settings.compute_dtype = _model_settings(), target, dtype
    settings.longest_row = settings.step_tokens = max(_LENGTHS)
    if offloaded:
        settings.recomputed_layers = 3
        layout = settings.distribution
        layout.zero_stage, layout.vocabulary_slices, layout.offload_activations = 2, 2, True
        layout.optimizer, layout.parameters = engine.Offload.cpu, engine.Offload.nvme
    return settings
