"""Other people's models, and our own exports, as model folders. No code of theirs is run."""
