"""Where the runs stand while some are unfinished."""

import numpy as np

from pretrain.report.groups import Group
from pretrain.report.tables import Cell, Table
from pretrain.report.training_results import history


def standing_table(group: Group) -> Table:
    runs = list(group.unfinished)
    if runs:
        runs += [(method.label, method.runs[0]) for method in group.methods]
    curves = [history(run, str(run.recipe.loop.max)) for _, run in runs]
    common = min((flops[-1] for flops, _ in curves if flops), default=0.0)
    rows: list[dict[str, Cell]] = []
    for (label, run), (flops, nlls) in zip(runs, curves, strict=True):
        reaches = bool(flops) and flops[0] <= common
        at_common = float(np.interp(common, flops, nlls)) if reaches else None
        # By the log, which is ahead of the summary.
        done = 1 if run.finished else run.share_spent(run.log.step, run.log.flops)
        rows.append(
            {
                "method": label,
                "folder": run.folder.path.absolute().name,
                "state": run.folder.state,
                "done": f"{done:.0%}",
                "latest val NLL": nlls[-1] if nlls else None,
                f"at {common:.3g} FLOPs": at_common,
            }
        )
    note = (
        "The last column is at the FLOPs that every validated run has reached, by interpolation. "
        "A method's order in mid-schedule need not be its order at the end."
    )
    if not common:
        note = "No run has had a validation yet."
    return Table("standing", "The standing so far", rows, [note])
