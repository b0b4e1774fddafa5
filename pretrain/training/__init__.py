"""Making a run: the only part that knows of ranks, DeepSpeed and wandb."""
