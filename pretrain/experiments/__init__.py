"""Plans for sets of runs. Nothing here trains."""
