"""One rank of trl_run.py's job under DeepSpeed on CPUs; fails unless ZeRO was really in effect."""

import json
import os
import sys
from pathlib import Path

from accelerate import PartialState
from deepspeed import DeepSpeedEngine
from trl import SFTTrainer

from trl_run import train


def require_zero(trainer: SFTTrainer, stage: int, ranks: int) -> None:
    engine = trainer.model_wrapped
    if not isinstance(engine, DeepSpeedEngine) or engine.zero_optimization_stage() != stage:
        sys.exit(f"the trainer did not run DeepSpeed at stage {stage}")
    if (engine.dp_world_size, trainer.args.world_size) != (ranks, ranks):
        sys.exit(f"DeepSpeed and the trainer did not both run on {ranks} ranks")

    parameters = list(engine.module.parameters())
    trained = sum(getattr(p, "ds_numel", p.numel()) for p in parameters if p.requires_grad)
    state = engine.optimizer.optimizer.state.values()
    shares = {"optimizer state": sum(entry["exp_avg"].numel() for entry in state) / trained}
    if stage == 3:
        held = sum(p.ds_tensor.numel() for p in parameters)
        shares["parameters"] = held / sum(p.ds_numel for p in parameters)
    for name, share in shares.items():
        if abs(share * ranks - 1) > 0.01:
            sys.exit(f"a rank held {share:.0%} of the {name}, not 1/{ranks}")


def main() -> None:
    job, report = json.loads(sys.argv[1]), Path(sys.argv[2])
    # With use_cpu, Accelerate ignores DeepSpeed; without, it finds no backend and counts one rank.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    trainer = train(
        job, report, accelerator_config={"use_configured_state": True}, dataloader_pin_memory=False
    )
    stage = job["settings"]["deepspeed"]["zero_optimization"]["stage"]
    require_zero(trainer, stage, int(os.environ["WORLD_SIZE"]))


if __name__ == "__main__":
    main()
