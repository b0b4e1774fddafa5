"""Gives lm-eval 0.4.13 the model `dlm`. That version reads no entry points, as later ones do.

The installed dlm_pretrain_lm_eval.pth imports this when Python starts as the `lm_eval` command.
"""

from importlib.util import find_spec

if find_spec("lm_eval") is not None:
    # lm-eval lists its own models only if none has been registered before.
    import lm_eval.models  # noqa: F401
    from lm_eval.api.registry import model_registry

    model_registry.register("dlm", target="pretrain.evaluation.harness_model:DlmLM")
