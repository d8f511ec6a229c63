"""Finds out before training whether all that a run will save has room."""

import shutil

from trimtab.errors import DoesNotFitError
from trimtab.offload import disk_folder
from trimtab.planning import Plan
from trimtab.run_folder import RunFolder
from trimtab.saving import Saver
from trimtab.terminal import size_text


def require_room(plan: Plan, folder: RunFolder, saver: Saver, saves: int, step: int) -> None:
    """For `saves` more checkpoints after `step`, and the final model."""
    config = plan.config
    trained = plan.job.model.trainable_parameters
    model = saver.bytes_for(trained)
    checkpoint = 3 * 4 * trained + (model if config.use_peft else saver.bytes_for(0))

    present = sum(number <= step for number in folder.checkpoints())
    at_most = at_end = present + max(saves, config.load_best_model_at_end)
    if config.save_total_limit is not None:
        kept = max(config.save_total_limit, 1 + config.load_best_model_at_end)
        at_most, at_end = min(at_most, max(kept, present) + 1), min(at_end, kept)
    needed = max((at_most - present) * checkpoint, (at_end - present) * checkpoint + model)

    place = folder.nearest_existing
    free = shutil.disk_usage(place).free
    if (offloaded := disk_folder(config)) and offloaded.stat().st_dev == place.stat().st_dev:
        free -= plan.node_disk_bytes
    if needed > free:
        fewer = ", or keep fewer checkpoints with save_total_limit or save_strategy no"
        raise DoesNotFitError(
            f"the run will need {size_text(needed)} in {folder.path}, for {at_most - present} "
            f"checkpoints of {size_text(checkpoint)} and a final {size_text(model)}, but "
            f"{size_text(max(free, 0))} is free; make room or choose another output_dir"
            f"{fewer if at_most > present else ''}"
        )
