"""The plan of each of a sweep's points."""

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from pretrain.experiments.comparison import Entry
from pretrain.experiments.sweep import Point, Sweep
from pretrain.experiments.trunks import share_trunks
from pretrain.planning.identity import as_begun
from pretrain.planning.plan import make_plan
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.resolve import chosen_keys, resolve


def plan_points(
    sweep: Sweep, ranks: int | None = None, *, needs_data: bool = True
) -> dict[str, Entry]:
    entries = {}
    with progress("planning point", len(sweep.points), transient=True) as show:
        for done, point in enumerate(sweep.points):
            show(done, "")
            try:
                entries[point.name] = _plan_point(sweep, point, ranks, needs_data=needs_data)
            except UserError as error:
                raise UserError(f"the point {point.name}: {error}") from None
    return share_trunks(entries) if sweep.file.share_trunk else entries


def _plan_point(sweep: Sweep, point: Point, ranks: int | None, *, needs_data: bool) -> Entry:
    recipe, deepspeed = resolve(point.flags, ranks)
    # A shipped sweep is like a shipped recipe: it may change, and its values are not the user's.
    chosen = sweep.overridden if sweep.is_shipped else chosen_keys(point.flags)
    recipe = as_begun(point.folder, recipe, chosen)
    split_batch(recipe, ranks or recipe.engine.gpus)
    return Entry(make_plan(recipe, point.folder, needs_data=needs_data), deepspeed, point.folder)
