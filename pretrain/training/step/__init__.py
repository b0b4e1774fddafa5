"""One optimizer step, from a rank's rows to the new weights and their averages."""
