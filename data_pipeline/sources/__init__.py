"""From the user's inputs to records of clean UTF-8 text, in pieces that can be read apart."""
