"""What a run writes as it goes, and how it finds its checkpoint again."""
