"""Has the engine choose what a job's settings leave out, for a site that is known."""

from dataclasses import replace

from trimtab import choices
from trimtab.engine import engine
from trimtab.engine_settings import distribution, job_settings
from trimtab.model import SourceModel
from trimtab.plan import DEVICE_MEMORY, FREE_DISK, Lengths, Plan, Site
from trimtab.settings.config import SFTConfig


def fit(config: SFTConfig, model: SourceModel, lengths: Lengths, site: Site) -> Plan:
    """The fastest plan that fits, or else the closest."""
    plan = search(config, model, lengths, site, any_will_do=False)
    assert plan is not None
    return plan


def search(
    config: SFTConfig, model: SourceModel, lengths: Lengths, site: Site, any_will_do: bool
) -> Plan | None:
    """If `any_will_do`, the first plan that fits, or else none; that is much quicker."""
    settings = job_settings(config, model, lengths.longest, site.threads)
    layouts = choices.other_layouts(
        config, model.description, model.settings.frozen, DEVICE_MEMORY in site.limits
    )
    others = [distribution(replace(config, **layout)) for layout in layouts]
    workload = _workload(config, lengths, model.settings.frozen)
    reserve = 0  # for the page tables of offloaded state, which follow from the choice
    while True:
        budget = _budget(config, site, reserve)
        found = engine.auto_fit(
            engine.Question(settings, others, budget, workload, site.hardware.rates, any_will_do)
        )
        if not found.candidates:
            return None
        values = choices.settings_of(found.candidates[0], model.description.layers)
        chosen = choices.with_given(config, {name: values[name] for name in choices.LAYOUT})
        plan = Plan(chosen, choices.left_open(config), found, lengths, workload, site)
        if plan.fits or not plan.choice.fits or site.card_bytes is None:
            return plan
        reserve = plan.page_table_bytes


def _workload(config: SFTConfig, lengths: Lengths, frozen: bool) -> engine.Workload:
    rows: float = config.rows_per_step
    if frozen:
        rows = config.per_device_eval_batch_size * config.data_ranks
    elif config.bin_tokens:
        rows *= max(1, config.bin_tokens / lengths.mean)
    return engine.Workload(rows, lengths.mean, lengths.supervised_share)


def _budget(config: SFTConfig, site: Site, reserve: int) -> engine.Budget:
    """What the limits leave for the arenas."""
    of_node = dict(site.limits)
    device, disk = of_node.pop(DEVICE_MEMORY, None), of_node.pop(FREE_DISK, None)
    return engine.Budget(
        None if device is None else device - (site.card_bytes or site.process_bytes) - reserve,
        min(of_node.values()) - config.nproc_per_node * site.process_bytes if of_node else None,
        disk,
        site.communicator_bytes,
    )
