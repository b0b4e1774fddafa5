"""The rows that a model trains on: their layout, their order and their batches."""
