"""What the user wrote: presets, files and flags, merged into the settings of a run."""
