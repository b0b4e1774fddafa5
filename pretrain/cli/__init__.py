"""The commands, which parse and print. Heavy imports wait until a command runs."""
