"""The looped transformer. An export takes it along, so it needs only torch and numpy."""
