"""The finished batches of one piece of an evaluation, kept so that a stopped job resumes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_pipeline.manifest import fingerprint
from data_pipeline.stored import append_text


@dataclass(frozen=True)
class Journal:
    """`key` is a fingerprint of all that decides the results. A line is one round's batches."""

    folder: Path
    key: str

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.key}.jsonl"

    def read(self) -> dict[int, list[Any]]:
        """The results by batch number. A line that is cut or damaged counts as not done."""
        done: dict[int, list[Any]] = {}
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            with suppress(ValueError, TypeError):
                checksum, batches = json.loads(line)
                if checksum == fingerprint(batches):
                    done.update(batches)
        return done

    def add(self, results: Mapping[int, list[Any]]) -> None:
        batches = list(results.items())
        self.folder.mkdir(parents=True, exist_ok=True)
        # The line before may have been cut short by a kill.
        append_text(self._path, "\n" + json.dumps([fingerprint(batches), batches]))
