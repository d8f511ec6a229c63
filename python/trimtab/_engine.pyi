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
    cuda = ...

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

class Offload(Enum):
    none = ...
    cpu = ...
    nvme = ...

class Arena(Enum):
    host = ...
    shared_host = ...
    disk = ...
    shared_disk = ...

class Quantisation(Enum):
    none = ...
    nf4 = ...
    nested_nf4 = ...

class LoraBias(Enum):
    none = ...
    all = ...
    lora_only = ...

class Mesh:
    tensor_ranks: int
    def __init__(self, ranks: int, ranks_per_node: int, tensor_ranks: int, /) -> None: ...

class Distribution:
    mesh: Mesh
    zero_stage: int
    optimizer: Offload
    parameters: Offload
    offload_activations: bool
    vocabulary_slices: int | None
    sequence_parallel: bool

class WarmupSchedule:
    def __init__(
        self,
        decay: Schedule,
        peak: float,
        floor: float,
        end_ratio: float,
        warmup: float,
        total_steps: int,
        logarithmic: bool,
        /,
    ) -> None: ...

class LossScaling:
    def __init__(
        self,
        initial: float,
        dynamic: bool,
        window: int,
        hysteresis: int,
        consecutive_hysteresis: bool,
        least: float,
        by_deepspeed: bool,
        /,
    ) -> None: ...

class Target:
    kernels: Kernels
    apart: bool
    def __init__(self, device: Device, kernels: Kernels, threads: int, /) -> None: ...

class LoraTarget:
    module: str
    def __init__(self, module: str, rank: int, scale: float, /) -> None: ...

class AdamSettings:
    def __init__(
        self,
        beta1: float,
        beta2: float,
        epsilon: float,
        decay: float,
        decoupled: bool,
        decay_vectors: bool,
        /,
    ) -> None: ...

class Interval:
    def __init__(self, steps: float, each_epoch: bool, /) -> None: ...

class ModelSettings:
    config: str
    lora: Sequence[LoraTarget]
    lora_dropout: float
    untie_head: bool
    frozen: bool
    vocabulary: int
    quantisation: Quantisation
    lora_bias: LoraBias
    saved_modules: Sequence[str]
    trained_tokens: Sequence[int]
    token_modules: Sequence[str]
    def __init__(self, other: ModelSettings = ..., /) -> None: ...

class JobSettings:
    model: ModelSettings
    target: Target
    distribution: Distribution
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
    warmup_schedule: WarmupSchedule | None
    loss_scaling: LossScaling
    log: Interval
    evaluate: Interval
    save: Interval
    eval_on_start: bool
    keep_best: bool
    unfused: Sequence[str]
    poison: bool

class Model:
    family: str
    vocabulary: int
    layers: int
    heads: int
    kv_heads: int
    dtype: DType
    default_lora_targets: list[str]
    embedding_module: str
    tied_head: bool
    transposed: bool
    quantisation: Quantisation
    modules: list[str]
    linear_modules: list[str]
    parameters: int
    trainable_parameters: int
    def __init__(self, settings: ModelSettings, /) -> None: ...
    def divides_among(self, ranks: int, /) -> bool: ...
    def kv_copies(self, ranks: int, /) -> int: ...

class Traffic:
    data: int
    tensor: int

class Job:
    traffic: Traffic
    model: Model
    micro_batch_tokens: int
    recomputed_layers: int
    device_bytes: int
    vocabulary_slices: int
    def arena_bytes(self, arena: Arena, /) -> int: ...
    def phase_bytes(self, phase: Phase, /) -> int: ...
    def purposes(self, phase: Phase, /) -> dict[str, int]: ...
    def program_text(self) -> str: ...

class Hardware:
    flops: float
    matmul_bytes: float
    memory_bytes: float
    launch_seconds: float
    copy_bytes: float
    host_bytes: float
    peer_bytes: float
    hop_seconds: float
    network_bytes: float
    disk_bytes: float

class Budget:
    def __init__(
        self,
        device: int | None = None,
        node: int | None = None,
        disk: int | None = None,
        communicator: int = 0,
    ) -> None: ...

class Workload:
    rows: float
    row_tokens: float
    def __init__(self, rows: float, row_tokens: float, supervised_share: float, /) -> None: ...

class Question:
    def __init__(
        self,
        settings: JobSettings,
        others: Sequence[Distribution],
        budget: Budget,
        workload: Workload,
        hardware: Hardware,
        any_will_do: bool,
        /,
    ) -> None: ...

class Estimate:
    seconds: float
    compute: float
    traffic: float
    copies: float
    host: float

class Needs:
    device: int
    node: int
    disk: int
    communicators: int

class Candidate:
    distribution: Distribution
    micro_batch_tokens: int
    recomputed_layers: int
    estimate: Estimate
    needs: Needs
    fits: bool

class Fit:
    job: Job
    candidates: list[Candidate]

def measure_rates(target: Target, dtype: DType, assumed: Hardware, /) -> Hardware: ...
def auto_fit(question: Question, /) -> Fit: ...
def fit_job(settings: JobSettings, budget: Budget, /) -> Job: ...
def warm_up(target: Target, /) -> None: ...
def resident_bytes() -> int: ...
def peak_resident_bytes() -> int: ...

class Stretch:
    segment: str
    name: str
    ops: int
    first_ops: list[int]
    bytes: dict[str, list[int]]

def step_timeline(job: Job, points: int, /) -> list[Stretch]: ...

class CardUsage:
    total: int
    used: int

def card_usage() -> CardUsage: ...

class KernelCheck:
    name: str
    passed: bool
    error: float
    tolerance: float
    problem: str

def has_cuda_kernels() -> bool: ...
def check_kernels(target: Target, dtype: DType, thorough: bool, /) -> list[KernelCheck]: ...

class RowFile:
    def __init__(self, path: str, vocabulary: int, /) -> None: ...

class Sampler:
    def __init__(self, rows: RowFile, settings: RunSettings, /) -> None: ...

class BaseWeights:
    matrix_dtype: DType
    unties_head: bool
    unused: list[str]
    def checksums(self, share: int, shares: int, threads: int, /) -> dict[str, str]: ...
    def sampled_checksums(self) -> dict[str, str]: ...

class WeightSource:
    base: BaseWeights
    def __init__(
        self, settings: ModelSettings, model: Sequence[str], adapter: Sequence[str], /
    ) -> None: ...

def stored_shape(paths: Sequence[str], tensor: str, /) -> list[int]: ...

class Progress:
    step: int
    evaluation_pending: bool
    sound_step: int
    best_step: int
    best_loss: float

class Checkpoint:
    progress: Progress
    def __init__(self, folder: str, /) -> None: ...
    def verify_documents(self) -> None: ...

class ModelFormat:
    def __init__(
        self, stem: str, dtype: DType, shard_bytes: int, seed: int, base_dtype: DType | None
    ) -> None: ...

def export_checkpoint(checkpoint: Checkpoint, folder: str, format: ModelFormat, /) -> None: ...
def export_merged(
    settings: ModelSettings,
    weights: WeightSource,
    source_dtype: DType,
    folder: str,
    format: ModelFormat,
    threads: int,
    /,
) -> bool: ...

class Remainder:
    steps: int
    checkpoints: int
    def __init__(self, sampler: Sampler, settings: RunSettings, done: int, /) -> None: ...

class Communicator:
    def __init__(
        self, group_name: str, device: Device, timeout: float, native: bool, /
    ) -> None: ...
    def check(self, dtype: DType, part: int, /) -> list[str]: ...

class ArenaFiles:
    def __init__(self, shared_host: str, disk: str, shared_disk: str, /) -> None: ...

class Seat:
    def __init__(self, by_axis: Sequence[Communicator | None], files: ArenaFiles, /) -> None: ...
    def shuffle_streams(self, seed: int, /) -> None: ...

class StepTimes:
    forward_backward: float
    reduce: float
    update: float
    waiting: float

class StepReport:
    step: int
    total_steps: int
    epoch: float
    loss: float
    grad_norm: float | None
    loss_scale: float | None
    seconds: StepTimes
    learning_rate: float
    tokens: int
    tokens_per_second: float

class Events:
    on_step: Callable[[StepReport], None]
    on_log: Callable[[StepReport], None]
    on_evaluating: Callable[[int, int], None]
    on_evaluated: Callable[[int, float], None]
    on_save: Callable[[int], None]
    should_stop: Callable[[], bool]

class OpTotal:
    op: str
    shape: str
    stream: str
    count: int
    seconds: float
    flops: float
    bytes: float

class TraceSpan:
    what: OpTotal
    buffer: str
    step: int
    start: float

class Profile:
    origin: float
    steps: int
    seconds: float
    spans: int
    trace_is_cut: bool
    def totals(self) -> list[OpTotal]: ...
    def span(self, index: int, /) -> TraceSpan: ...

class Session:
    progress: Progress
    def __init__(
        self,
        job: Job,
        weights: WeightSource,
        settings: RunSettings,
        seat: Seat,
        resumed: Checkpoint | None,
    ) -> None: ...
    def measured_bytes(self, phase: Phase, /) -> int: ...
    def start_profile(self, most_spans: int, /) -> Profile: ...
    def load(self, weights: WeightSource, checkpoint: Checkpoint, /) -> None: ...
    def save_model(self, folder: str, format: ModelFormat, /) -> None: ...
    def save_checkpoint(self, folder: str, run: str, /) -> None: ...
    def judge_last_update(self, sampler: Sampler, /) -> None: ...
    def evaluate(self, rows: RowFile, go_on: Callable[[int], bool], /) -> float | None: ...
    def train(self, sampler: Sampler, eval_rows: RowFile | None, events: Events) -> bool: ...
