"""The losses at one position, and the code that sums them without whole-batch logits."""
