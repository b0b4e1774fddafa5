"""Each method's colour, which it keeps in every plot of a report."""

from collections.abc import Iterable

COLOURS = 10


class Palette:
    """Methods come in the order of their importance. A plot colours the first ten that it has."""

    def __init__(self, methods: Iterable[str]) -> None:
        self._places = {label: place for place, label in enumerate(dict.fromkeys(methods))}

    def place(self, label: str) -> int:
        """Of the method whose name the label has, before any settings of an evaluation."""
        names = [
            name
            for name in self._places
            if label == name or label.startswith((f"{name}, ", f"{name} ("))
        ]
        return self._places[max(names, key=len)] if names else len(self._places)

    def foremost(self, labels: Iterable[str]) -> list[int]:
        return sorted({self.place(label) for label in labels})[:COLOURS]
