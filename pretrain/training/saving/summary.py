"""summary.json: the state of a run, and its result once it has one."""

from typing import Any

from data_pipeline.stored import write_json
from pretrain.formats.checkpoint import Ledger
from pretrain.formats.run_folder import FORMAT_VERSION, RunFolder
from pretrain.planning.plan import Plan
from pretrain.training.plugin_checks import plugin_findings
from pretrain.training.saving.metrics import finite_or_null


def write_summary(folder: RunFolder, plan: Plan, ledger: Ledger, status: str, **facts: Any) -> None:
    recipe = plan.recipe
    corpus = plan.data
    # The last validation may be that of a checkpoint which did not charge for the lengths.
    leaves_lengths_out = plan.is_given_lengths and "val_length_nll" not in ledger.validation
    summary = {
        "format_version": FORMAT_VERSION,
        "status": status,
        "name": recipe.name,
        "size": recipe.size,
        "preset": recipe.preset,
        "seed": recipe.seed,
        "length": recipe.model.length,
        "score_frame": recipe.data.score_frame,
        "parameters": plan.parameters,
        "steps": ledger.step,
        "skipped_steps": ledger.step - ledger.updates,
        "skipped_spikes": ledger.spikes,
        "tokens": plan.tokens(ledger.step),
        "flops": ledger.flops,
        "own_flops": ledger.flops - plan.inherited_flops,
        **plan.record.model_dump(exclude={"recipe", "training_data"}),
        "milestones": recipe.checkpoint.milestones,
        "convention": recipe.budget.convention,
        "executed_flops": ledger.executed_flops,
        "seconds": ledger.seconds,
        "val_nll": ledger.val_nll_by_loops.get(str(recipe.loop.max)),
        "val_nll_is_bound": recipe.objective.noise_kind.likelihood_is_bound,
        "val_nll_is_given_length": leaves_lengths_out,
        "val_nll_by_loops": ledger.val_nll_by_loops,
        "val_nll_by_corpus": ledger.val_nll_by_corpus,
        **ledger.validation,
        "inference_flops_by_loops": {
            str(loops): plan.accountant.forward(loops) for loops in plan.validation_loops
        },
        "data": [str(path) for path in corpus.folders],
        "corpus_fingerprints": [manifest.fingerprint for manifest in corpus.manifests],
        "validation_fingerprint": plan.validation_corpus.fingerprint,
        "trained_on_documents": plan.validation_corpus.trained_on_documents,
        "training_data_is_gone": plan.validation_corpus.training_data_is_gone,
        "epochs": max(plan.epochs),
        **(plugin_findings(plan) if status == "finished" else {}),
        **facts,
    }
    write_json(folder.summary_file, finite_or_null(summary))
