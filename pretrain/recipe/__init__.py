"""From presets, files and flags to the settings of a run, and from its budget to its steps."""
