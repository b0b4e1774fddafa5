"""What a recipe will do and cost: its steps, FLOPs, memory, traffic and hours."""
