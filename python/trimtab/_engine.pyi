"""The C++ extension. include/trimtab/settings.h documents the settings."""

from collections.abc import Callable, Sequence
from enum import Enum

class DType(Enum):
    float32 = ...
    bfloat16 = ...
    float16 = ...

class Device(Enum):
    cpu = ...
    cuda = ...

class Kernels(Enum):
    aten = ...
    cpu = ...

class Schedule(Enum):
    linear = ...
    cosine = ...
    constant = ...
    constant_with_warmup = ...

class Phase(Enum):
    load = ...
    train = ...
    eval = ...
    save = ...

class Target:
    def __init__(self, device: Device, kernels: Kernels, threads: int, /) -> None: ...

class LoraTarget:
    def __init__(self, module: str, rank: int, scale: float, /) -> None: ...

class AdamSettings:
    def __init__(self, beta1: float, beta2: float, epsilon: float, decay: float, /) -> None: ...

class Interval:
    def __init__(self, steps: float, each_epoch: bool, /) -> None: ...

class ModelSettings:
    config: str
    lora: Sequence[LoraTarget]
    lora_dropout: float
    untie_head: bool

class JobSettings:
    model: ModelSettings
    target: Target
    adam: AdamSettings
    compute_dtype: DType
    source_dtype: DType
    longest_row: int
    step_tokens: int
    micro_batch_tokens: int | None
    recomputed_layers: int | None

class RunSettings:
    seed: int
    shuffle: bool
    bin_tokens: int
    batch_size: int
    eval_batch_size: int
    epochs: float
    max_steps: int
    learning_rate: float
    schedule: Schedule
    warmup: float
    max_grad_norm: float
    log: Interval
    evaluate: Interval
    save: Interval
    eval_on_start: bool
    poison: bool

class Model:
    family: str
    vocabulary: int
    layers: int
    dtype: DType
    default_lora_targets: list[str]
    embedding_module: str
    linear_modules: list[str]
    parameters: int
    trainable_parameters: int
    def __init__(self, settings: ModelSettings, /) -> None: ...

class Job:
    model: Model
    micro_batch_tokens: int
    recomputed_layers: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    def phase_bytes(self, phase: Phase, /) -> int: ...
    def purposes(self, phase: Phase, /) -> dict[str, int]: ...
    def program_text(self) -> str: ...

def fit_job(settings: JobSettings, budget: int | None) -> Job: ...
def warm_up(target: Target, /) -> None: ...
def resident_bytes() -> int: ...
def peak_resident_bytes() -> int: ...

class RowFile:
    def __init__(self, path: str, vocabulary: int, /) -> None: ...

class Sampler:
    def __init__(self, rows: RowFile, settings: RunSettings, /) -> None: ...

class WeightSource:
    matrix_dtype: DType
    unties_head: bool
    unused: list[str]
    def __init__(
        self, settings: ModelSettings, model: Sequence[str], adapter: Sequence[str], /
    ) -> None: ...

class StepReport:
    step: int
    total_steps: int
    epoch: float
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    tokens_per_second: float

class Events:
    on_step: Callable[[StepReport], None]
    on_log: Callable[[StepReport], None]
    on_evaluating: Callable[[int, int], None]
    on_evaluated: Callable[[int, float], None]
    on_save: Callable[[int], None]

class Session:
    def __init__(self, job: Job, weights: WeightSource, settings: RunSettings, /) -> None: ...
    def measured_bytes(self, phase: Phase, /) -> int: ...
    def save(self, path: str, dtype: DType, /) -> None: ...
    def train(self, sampler: Sampler, eval_rows: RowFile | None, events: Events) -> None: ...
