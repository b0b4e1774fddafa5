"""What a run measures of itself, and the alarms that it raises."""
