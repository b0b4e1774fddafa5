"""One file per command: parsing and printing. Heavy imports wait until a command runs."""
