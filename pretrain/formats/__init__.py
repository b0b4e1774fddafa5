"""What a run stores. Every later release must open it; see docs/formats.md."""
