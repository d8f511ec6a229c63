"""Finds out before training whether all that a run will save has room."""

import shutil

from trimtab.errors import DoesNotFitError
from trimtab.host.terminal import size_text
from trimtab.offload import disk_folder
from trimtab.plan import Plan
from trimtab.run_folder import RunFolder
from trimtab.saving import Saver
from trimtab.settings.rules import checkpoint_limit


def require_room(plan: Plan, folder: RunFolder, saver: Saver, saves: int, step: int) -> None:
    """For `saves` more checkpoints after `step`, and the final model."""
    config = plan.config
    trained = plan.job.model.trainable_parameters
    model = saver.bytes_for(trained)
    checkpoint = 3 * 4 * trained + (model if config.use_peft else saver.bytes_for(0))

    present = sum(number <= step for number in folder.checkpoints())
    at_most = at_end = present + max(saves, config.load_best_model_at_end)
    if limit := checkpoint_limit(config):
        kept = max(limit, 1 + config.load_best_model_at_end)
        at_most, at_end = min(at_most, kept + 1), min(at_end, kept)
    needed = max((at_most - present) * checkpoint, (at_end - present) * checkpoint + model)

    more = max(at_most - present, 0)
    offloaded = disk_folder(config)
    same_disk = offloaded and offloaded.stat().st_dev == folder.nearest_existing.stat().st_dev
    require_bytes(
        folder,
        needed + (plan.node_disk_bytes if same_disk else 0),
        f"{more} more checkpoints of {size_text(checkpoint)} and a final {size_text(model)}"
        + (", beside what is offloaded," if same_disk else ""),
        ", or keep fewer with save_total_limit or save_strategy no" if more else "",
    )


def require_bytes(folder: RunFolder, needed: int, what: str, advice: str = "") -> None:
    free = shutil.disk_usage(folder.nearest_existing).free
    if needed > free:
        raise DoesNotFitError(
            f"{what} will need {size_text(needed)} in {folder.path}, but {size_text(free)} is "
            f"free; make room or choose another output_dir{advice}"
        )
