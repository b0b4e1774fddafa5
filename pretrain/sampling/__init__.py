"""The sampling loop and the samplers. A sample depends on its seed and index, not on its batch."""
