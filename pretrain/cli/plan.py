"""Show what a run would cost. Needs no data, GPU or network."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

from tabulate import tabulate

from pretrain.cli.flags import (
    add_gpus_flag,
    add_pricing_flags,
    add_run_flags,
    between,
    given_flags,
    refuse_unused,
    run_flags,
)
from pretrain.planning.assumptions import Assumptions


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, ds_config="auto")
    add_gpus_flag(parser)
    add_pricing_flags(parser)
    parser.add_argument(
        "--bench",
        type=Path,
        metavar="FILE",
        help="price at the rate in a saved `pretrain bench --json`",
    )
    parser.add_argument(
        "--gpu-memory",
        type=between(1e-6, 1e12),
        default=Assumptions.gpu_bytes / 1e9,
        metavar="GB",
        help="of one GPU; default: %(default)g",
    )
    parser.add_argument(
        "--bandwidth",
        type=between(1e-6, 1e12),
        default=Assumptions.bytes_per_second / 1e9,
        metavar="GB/S",
        help="at which one rank sends; default: %(default)g",
    )
    parser.add_argument("--json", action="store_true")


def run(options: argparse.Namespace) -> None:
    from pretrain.planning.quote import quote

    if options.bench:
        refuse_unused(given_flags(options, add_pricing_flags), used=(), user="a plan with --bench")
    assumed = Assumptions(
        peak_flops=options.peak_flops,
        utilisation=options.utilisation,
        gpu_bytes=options.gpu_memory * 1e9,
        bytes_per_second=options.bandwidth * 1e9,
    )
    facts = quote(run_flags(options), gpus=options.gpus, assumed=assumed, bench=options.bench)
    print(json.dumps(facts, indent=2) if options.json else _describe(facts))


def _loops(loop: dict[str, Any]) -> str:
    if loop["max"] == 1 and not (loop["add_input"] or loop["norm"]):
        return "none"
    block = "{layers} of the layers, after the first {start}"
    rule = "mid(h) + h0" if loop["add_input"] else "mid(h)"
    if loop["norm"]:
        rule = f"LayerNorm({rule})"
    parts = [block, f"h = {rule}", "{counts} counts with S_max = {max}"]
    if loop["begin"]:
        parts.append("from {begin:.2%} of the budget on")
    parts += [key.replace("_", " ") for key in ("gate", "injection", "mask_noise") if loop[key]]
    return "; ".join(parts).format(**loop)


def _training(facts: dict[str, Any]) -> dict[str, str]:
    """Return the lines about the network and its optimizer."""
    model = facts["model"]
    optimizer = facts["optimizer"]
    network = "{layers} layers x {width}, {heads} heads, {block} blocks, dropout {dropout:g}"
    kind = "AdamW"
    if optimizer["kind"] == "muon":
        kind = f"Muon with momentum {optimizer['momentum']:g} for the blocks, and else AdamW"
    settings = "betas {betas[0]:g} and {betas[1]:g}, weight decay {weight_decay:g}, clip {clip:g}"
    rates = ", ".join(f"{part} {rate:.3g}" for part, rate in facts["learning_rates"].items())
    after_warmup = {
        "constant": "constant",
        "cosine": "a cosine down to {final_lr_ratio:.0%}",
        "wsd": "constant, and a linear decay to {final_lr_ratio:.0%} over the last {decay:.0%}",
    }[optimizer["schedule"]].format(**optimizer)
    return {
        "network": network.format(**model) + (", QK-norm" if model["qk_norm"] else ""),
        "loops": _loops(facts["loop"]),
        "optimizer": f"{kind}; {settings.format(**optimizer)}"
        + ("; spikes are skipped" if optimizer["skip_spikes"] else ""),
        "rate": f"{optimizer['lr']:.3g} at its peak: {rates}",
        "schedule": f"a warm-up over {facts['warmup_share']:.2%} of the run, then {after_warmup}",
    }


def _describe(facts: dict[str, Any]) -> str:
    unit = "GPU" if facts["device_type"] == "cuda" else "rank"
    sources = [f"{epochs:,.2f} of {name}" for name, epochs in facts["epochs_by_source"].items()]
    flops = "{flops:.6g} of a budget of {budget_flops:.6g} ({convention})".format(**facts)
    rows = "unknown without --data"
    if facts["padding_share"] is not None:
        rows = "{cut_rows_share:.1%} are cut; {padding_share:.1%} of positions are padding".format(
            **facts
        )
    if facts["parent_flops"]:
        flops += f", {facts['parent_flops']:.6g} of them spent by the run that it continues"
    elif facts["inherited_flops"]:
        flops += f", {facts['inherited_flops']:.6g} of them the initial model's"
    if facts["measured_on"]:
        hours_heading = f"{unit}-hours"
        rate = f"the rate measured on {facts['measured_on']}"
    else:
        # The hours are those of an assumed GPU, wherever the run goes.
        hours_heading = "GPU-hours"
        rate = "an assumed {utilisation:.0%} of {peak_flops:.3g} FLOP/s".format(**facts)
    by_purpose = facts["memory_bytes_by_purpose"]
    memory = ", ".join(f"{purpose} {size / 1e9:.1f}" for purpose, size in by_purpose.items())
    micro_batches = "{accumulation} micro-batches x {micro_batch} rows".format(**facts)
    sent = facts["communication_bytes_per_step"] / 1e9
    seconds = facts["communication_seconds_per_step"]
    bandwidth = facts["bandwidth_bytes_per_second"] / 1e9
    traffic = f"{sent:.3g} GB sent by a {unit} in a step: {seconds:.3g} s at {bandwidth:g} GB/s"
    disk = facts["disk_bytes"] / 1e9
    parameters = f"{facts['parameters']:,}"
    if facts["active_parameters"] < facts["parameters"]:
        parameters += f", of which {facts['active_parameters']:,} are active for a token"
    exports = facts["exports"].items()
    fitting = ["dlm", *(name for name, problem in exports if not problem)]
    unfitting = [f"{name} {problem}" for name, problem in exports if problem]
    lines = {
        "parameters": f"{parameters} (vocabulary {facts['vocab']:,})",
        **_training(facts),
        "steps": f"{facts['steps']:,}",
        "tokens": f"{facts['tokens']:,}",
        "batch": "{batch_tokens:,} tokens in {batch_rows:,} rows".format(**facts),
        "epochs": ", ".join(sources) or "unknown without --data",
        "rows": rows,
        "FLOPs": flops,
        "a token": f"{facts['flops_per_token']:,} FLOPs to train on",
        hours_heading: f"{facts['gpu_hours']:,.4g} at {rate}",
        "hours": f"{facts['hours']:,.3g} on {facts['gpus']} {unit}s",
        "layout": f"{facts['gpus']} {unit}s x {micro_batches}, ZeRO-{facts['zero_stage']}",
        "memory": f"about {facts['memory_bytes'] / 1e9:.1f} GB a {unit}: {memory}",
        "traffic": traffic,
        "disk": f"up to {disk:,.3g} GB, with {len(facts['milestones'])} milestones",
        "exports": "\n".join([", ".join(fitting), *unfitting]),
    }
    title = "{recipe} at {size}, under the {preset} preset".format(**facts)
    table = tabulate(lines.items(), tablefmt="plain", disable_numparse=True)
    return f"{title}\n{textwrap.indent(table, '  ')}"
