"""What `sweep fit` prints, from the content of fit.json."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipeline.console import printable
from pretrain.report.tables import text_table

Facts = dict[str, Any]


def fit_text(content: Facts, picture: Path) -> str:
    """It ends with the jobs, and of those with the best diffusion method's."""
    target = content["extrapolated_to_flops"]
    methods = content["methods"]
    parts = ["\n".join(_method(name, facts, target)) for name, facts in methods.items()]
    for name, gap in content["gaps"].items():
        crossing = f" at {_interval(gap['crossing'])} FLOPs" if gap["crossing"] else ""
        parts.append(
            f"{name} minus {content['baseline']}, each at its best size: "
            f"{_interval(gap['at_target'], '+.3f')} nats at {target:.3g} FLOPs; "
            f"{gap['finding']}{crossing}."
        )
    if unfinished := content["unfinished_points"]:
        parts.append(f"{unfinished} unfinished points are left out.")
    parts.append(f"C is the budget, and brackets hold 95% intervals. The plots are in {picture}")
    jobs = {name: facts["job"] for name, facts in methods.items() if facts["job"]}
    for name in sorted(jobs, key=lambda n: (jobs[n]["is_bound"], -jobs[n]["loss"]["value"])):
        job = jobs[name]
        parts.append(
            f"{name} at {target:.3g} FLOPs: {job['layers']} layers x {job['width']}, "
            f"{job['parameters']:,} parameters, {job['tokens']:.3g} tokens, {job['epochs']:.2f} "
            f"epochs, the rate {job['lr']:.2g}, and an NLL of {_interval(job['loss'], '.3f')}\n"
            f"{job['sbatch']}"
        )
    return printable("\n\n".join(parts))


def _interval(estimate: Facts, form: str = ".3g") -> str:
    return "{value:{form}} ({low:{form}} to {high:{form}})".format(**estimate, form=form)


def _method(name: str, facts: Facts, target: float) -> Iterator[str]:
    rows = []
    for curve in facts["curves"]:
        best = ["-", "-"]
        if not curve["problem"]:
            best = [f"{curve['best_parameters']:,.0f}", f"{curve['best_loss']:.3f}"]
        rows.append([f"{curve['flops']:.3g}", str(len(curve["losses"])), *best])
    yield name
    yield text_table(["FLOPs", "runs", "best parameters", "best NLL"], rows)
    if facts["estimates"]:
        yield from _parabolas(facts["estimates"], target)
    if facts["law"]:
        yield from _law(facts)
    yield from (f"note: {note}" for note in facts["notes"])


def _parabolas(estimates: Facts, target: float) -> Iterator[str]:
    shown = {name: _interval(estimate) for name, estimate in estimates.items()}
    yield f"By the parabolas, best size ~ C^a: a = {shown['size_exponent']}"
    prediction = f"  at {target:.3g} FLOPs: best size {shown['predicted_parameters']}"
    if "loss_floor" in shown:
        yield "  best NLL = E + A C^-b: b = {loss_exponent}, E = {loss_floor}".format(**shown)
        yield f"{prediction}, NLL {shown['predicted_loss']}"
    else:
        yield f"  among these budgets, best NLL ~ C^-b: b = {shown['loss_slope']}"
        yield prediction


def _law(facts: Facts) -> Iterator[str]:
    law = facts["law"]
    terms = ", ".join(f"{name} = {_interval(law[name])}" for name in ("E", "alpha", "beta"))
    yield f"L(N, D) = E + A / N^alpha + B / D^beta: {terms}"
    if held_out := facts["held_out"]:
        yield (
            "  held out, the runs at {flops:.3g} FLOPs lie {mean_error:+.3f} nats from the others' "
            "law on average, and at most {largest_error:+.3f}".format(**held_out)
        )
    target = facts["target"]
    beyond = target["flops"] / law["largest_flops"]
    kind = "EXTRAPOLATION" if beyond > 1 else "interpolation"
    yield f"  {kind} to {target['flops']:.3g} FLOPs, {beyond:.3g} times the largest budget:"
    names = {"parameters": "best size", "tokens": "tokens", "epochs": "epochs", "lr": "rate"}
    for key, name in names.items():
        if target[key]:
            yield f"    {name:<10}{_interval(target[key])}"
    yield f"    {'NLL':<10}{_interval(target['loss'], '.3f')}"
