"""What a run chooses by trial for its devices: kernels, shortcuts, and the layout of a step."""
