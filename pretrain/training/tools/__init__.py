"""The commands that try a run out: `bench`, `doctor` and `check-recipe`."""
