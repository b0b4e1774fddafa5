"""The papers' small tasks, as prepared folders with the `fixed` layout."""
