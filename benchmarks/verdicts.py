"""The targets, and how each is judged from the contenders' figures."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from harness import markdown, spread
from turns import ESTIMATE, LOSS, PEAK, RATE, SPEED, STEP_BEGUN, Results

SAME_LOSS = 1e-3  # relative; dropout and the adapters' first values differ between the programs
SAME_LOSS_IN_BF16 = 2e-2


@dataclass(frozen=True)
class Goal:
    """A contender's figure, by itself or over that of the best of its rivals, within bounds."""

    wording: str
    own: str
    figure: str
    rivals: tuple[str, ...] = ()
    least: float = 0
    most: float = math.inf
    form: str = "{:.2f}x"
    same_loss: float | None = SAME_LOSS
    imports: tuple[str, str] | None = None  # taken off each side's peak

    @property
    def contenders(self) -> set[str]:
        return {self.own, *self.rivals, *(self.imports or ())}

    def tried(self, results: Results) -> bool:
        return results.tried(self.own) and (not self.rivals or any(map(results.tried, self.rivals)))

    def cells(self, results: Results) -> list[str]:
        """What was measured, the losses, and the verdict."""
        sign = -1 if self.figure == PEAK else 1
        medians = {name: results.median(name, self.figure) for name in self.rivals}
        ran = {name: sign * median for name, median in medians.items() if median is not None}
        rival = max(ran, key=ran.__getitem__, default=None)
        values = self._values(results, rival) if rival or not self.rivals else []
        if not values:
            return ["", "", "not measured"]
        verdict = "met" if self.least <= statistics.median(values) <= self.most else "missed"
        losses = ""
        if rival and self.same_loss:
            ours, theirs = (results.median(name, LOSS) or math.nan for name in (self.own, rival))
            losses = f"{ours:.4f}, {theirs:.4f}"
            if not math.isclose(ours, theirs, rel_tol=self.same_loss):
                verdict = "void: the losses differ"
        return [spread(values, self.form), losses, verdict]

    def _values(self, results: Results, rival: str | None) -> list[float]:
        """A ratio is taken within each round, since the machine's speed drifts."""

        def side(name: str, index: int) -> dict[int, float]:
            values = results.of(name, self.figure)
            if self.imports is None:
                return values
            floor = results.median(self.imports[index], self.figure)
            return {} if floor is None else {n: value - floor for n, value in values.items()}

        ours = side(self.own, 0)
        if rival is None:
            return list(ours.values())
        theirs = side(rival, 1)
        return [ours[number] / theirs[number] for number in ours if number in theirs]


@dataclass(frozen=True)
class Target:
    job: str
    goals: list[Goal]


def _twice(peer: str, own: str, rivals: str, *more: str) -> Goal:
    ways = (f"{rivals} accumulating", f"{rivals} padding-free", *more)
    return Goal(f"2 times {peer}", own, SPEED, ways, least=2)


def _near(wording: str, own: str, base: str, same_loss: float | None = SAME_LOSS) -> Goal:
    return Goal(wording, own, SPEED, (base,), least=0.85, form="{:.0%}", same_loss=same_loss)


def _of_matmul(share: float, own: str, matmul: str) -> Goal:
    wording = f"{share:.0%} of the {matmul.partition(',')[0]} rate"
    return Goal(wording, own, RATE, (matmul,), least=share, form="{:.0%}", same_loss=None)


def _estimated(own: str) -> Goal:
    return Goal("estimated within 20%", own, ESTIMATE, least=0.8, most=1.2, form="{:.0%}")


def _in_bf16(times: float, job: str) -> list[Goal]:
    own = f"{job} in bf16, trimtab"
    ways = ("accumulating", "padding-free", "with autocast")
    rivals = tuple(f"{job} in bf16, TRL {way}" for way in ways)
    wording = f"{times} times TRL at its fastest"
    faster = Goal(wording, own, SPEED, rivals, least=times, same_loss=SAME_LOSS_IN_BF16)
    return [faster, _estimated(own)]


def _of_family(name: str) -> Target:
    own = f"{name} LoRA, trimtab"
    rivals = (f"{name} LoRA, TRL accumulating", f"{name} LoRA, TRL padding-free")
    faster = Goal("2.5 times TRL in fp32", own, SPEED, rivals, least=2.5)
    return Target(f"{name} LoRA", [faster, _estimated(own)])


def _of_experts(job: str, same_loss: float) -> Target:
    own = f"{job}, trimtab"
    ways = itertools.product(("accumulating", "padding-free"), ("grouped_mm", "eager"))
    rivals = tuple(f"{job}, TRL {way} with {kind}" for way, kind in ways)
    dense = (f"{own} on the dense model",)
    goals = [
        Goal("2.5 times TRL at its fastest", own, SPEED, rivals, least=2.5, same_loss=same_loss),
        Goal("70% of a dense model", own, SPEED, dense, least=0.7, form="{:.0%}", same_loss=None),
    ]
    return Target(job, [*goals, _estimated(own)])


def _of_dpo(job: str, same_loss: float = SAME_LOSS) -> Target:
    own = f"{job}, trimtab"
    rivals = tuple(f"{job}, TRL {way}" for way in ("accumulating", "batched", "precomputing"))
    faster = Goal("3.5 times TRL at its fastest", own, SPEED, rivals, 3.5, same_loss=same_loss)
    smaller = Goal("half of TRL's least peak", own, PEAK, rivals, most=0.5, same_loss=None)
    return Target(job, [faster, smaller])


def _half(wording: str, own: str, rivals: tuple[str, ...], same_loss: float = SAME_LOSS) -> Goal:
    imports = ("imports, trimtab", "imports, TRL")
    return Goal(wording, own, PEAK, rivals, most=0.5, same_loss=same_loss, imports=imports)


def _two_ranks(method: str) -> Target:
    def own(stage: int) -> str:
        return f"{method}, stage {stage}, trimtab"

    goals = [
        _twice(f"DeepSpeed at stage {stage}", own(stage), f"{method}, stage {stage}, DeepSpeed")
        for stage in (2, 3)
    ]
    near = _near("stage 3 within 15% of stage 0", own(3), own(0))
    return Target(f"two ranks, {method}", [*goals, near])


def _unchanged(grown: str) -> Iterator[Goal]:
    base = "one row, repeated"
    yield _near(f"{grown}: speed within 15%", grown, base, same_loss=None)
    yield Goal(
        f"{grown}: peak within 1%", grown, PEAK, (base,), most=1.01, form="{:.1%}", same_loss=None
    )


_LORA, _FP32, _BF16 = "LoRA, trimtab", "smallest, TRL in fp32", "smallest, TRL in bf16"
_WIDE = "wide LoRA, trimtab"
TARGETS = {
    "lora": Target(
        "LoRA, one rank",
        [
            _twice("TRL in fp32", _LORA, "LoRA, TRL", "LoRA, TRL at its defaults"),
            _of_matmul(0.75, _LORA, "fp32 matmul, before LoRA"),
            _estimated(_LORA),
        ],
    ),
    "full": Target(
        "full fine-tuning, one rank",
        [_twice("TRL in fp32", "full, trimtab", "full, TRL"), _estimated("full, trimtab")],
    ),
    "wide": Target(
        "wide LoRA",
        [
            Goal(
                "1.7 times TRL in fp32",
                _WIDE,
                SPEED,
                ("wide LoRA, TRL accumulating", "wide LoRA, TRL padding-free"),
                least=1.7,
            ),
            _of_matmul(0.85, _WIDE, "fp32 matmul, before wide LoRA"),
            _estimated(_WIDE),
        ],
    ),
    "qwen3.5": _of_family("Qwen3.5"),
    "gemma3": _of_family("Gemma 3"),
    "qwen3.5-bf16": Target("Qwen3.5 LoRA in bf16", _in_bf16(2.5, "Qwen3.5 LoRA")),
    "gemma3-bf16": Target("Gemma 3 LoRA in bf16", _in_bf16(2.5, "Gemma 3 LoRA")),
    "experts": _of_experts("experts LoRA", SAME_LOSS),
    "experts-bf16": _of_experts("experts LoRA in bf16", SAME_LOSS_IN_BF16),
    "dpo": _of_dpo("DPO with LoRA"),
    "dpo-bf16": _of_dpo("DPO with LoRA in bf16", SAME_LOSS_IN_BF16),
    "dpo-full": _of_dpo("full DPO"),
    "lora-bf16": Target("LoRA in bf16", _in_bf16(4, "LoRA")),
    "wide-bf16": Target(
        "wide LoRA in bf16",
        [
            *_in_bf16(2.2, "wide LoRA"),
            _of_matmul(0.7, "wide LoRA in bf16, trimtab", "bf16 matmul, before wide LoRA"),
        ],
    ),
    "wide-full-bf16": Target("wide full fine-tuning in bf16", _in_bf16(2, "wide full")),
    "smallest": Target(
        "LoRA at its smallest, above the imports",
        [
            _half("half of TRL's peak", "smallest, trimtab", (_FP32, _BF16), SAME_LOSS_IN_BF16),
            _half("half of TRL's peak in fp32", "smallest, trimtab", (_FP32,)),
            _half("the same with no offload", "smallest, trimtab without offload", (_FP32,)),
        ],
    ),
    "long": Target(
        "Qwen2.5-0.5B's shape, long rows, LoRA",
        [_of_matmul(0.7, "long rows, trimtab", "fp32 matmul, before long rows")],
    ),
    "ranks": _two_ranks("LoRA"),
    "ranks-full": _two_ranks("full"),
    "offload": Target(
        "parameter and optimizer offload",
        [
            _near(f"to {home}, within 15% of none", f"{_LORA} offloading to {home}", _LORA)
            for home in ("cpu", "nvme")
        ],
    ),
    "qlora": Target(
        "QLoRA",
        [
            _near("within 15% of LoRA", "QLoRA, trimtab", _LORA, same_loss=None),
            Goal(
                "ahead of PEFT with bitsandbytes",
                "QLoRA, trimtab",
                SPEED,
                ("QLoRA, PEFT accumulating", "QLoRA, PEFT padding-free"),
                least=1,
            ),
        ],
    ),
    "start": Target(
        "command start to first step",
        [
            Goal(f"under 10 s, {cache}", f"start, {cache}", STEP_BEGUN, most=10, form="{:.1f} s")
            for cache in ("token cache empty", "token cache warm")
        ],
    ),
    "growth": Target(
        "a larger job", [*_unchanged("ten times the rows"), *_unchanged("ten times the steps")]
    ),
}


def table(results: Results) -> str:
    """Leaves out the goals that no run was started for."""
    rows = []
    for target in TARGETS.values():
        goals = [goal for goal in target.goals if goal.tried(results)]
        for index, goal in enumerate(goals):
            rows.append(["" if index else target.job, goal.wording, *goal.cells(results)])
    return markdown(["job", "target", "measured", "mean losses", ""], rows)
