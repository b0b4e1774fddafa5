"""One file per sampler. A sample depends on its seed and index, and not on its batch."""
