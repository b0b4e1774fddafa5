"""A model in the Hugging Face layout."""
