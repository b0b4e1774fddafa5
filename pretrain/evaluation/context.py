"""What every task is given: the model, the devices, and the user's choices."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.stored import write_json
from pretrain.batches import Corpus
from pretrain.evaluation.devices import Devices
from pretrain.model import Model
from pretrain.recipe.resolve import read_resolved
from pretrain.run_folder import RunFolder

Result = dict[str, Any]


@dataclass(frozen=True)
class Context:
    folder: RunFolder
    model: Model
    devices: Devices
    data: Sequence[Path] = ()
    loops: Sequence[int] = ()
    count: int | None = None
    draws: int | None = None
    batch: int | None = None
    seed: int = 0

    @property
    def rows_at_once(self) -> int:
        return self.batch or max(1, 8192 // self.model.config.length)

    def corpus(self, folder: Path | None = None) -> Corpus:
        """A prepared folder, or the run's own data, cut as the model expects."""
        config = self.model.config
        if folder is None:
            folders = [Path(path) for path in self.folder.summary()["data"]]
            weights = read_resolved(self.folder.recipe_file).data.weights
        else:
            folders, weights = [folder], []
        corpus = Corpus(folders, weights, config.length, config.score_frame)
        if corpus.tokenizer.fingerprint != config.tokenizer.fingerprint:
            raise UserError(
                f"{folders[0]} was prepared with another tokenizer than the model's; "
                f"prepare it again with --tokenizer {self.model.folder}"
            )
        corpus.require("validation", 1, "prepare it with --val-fraction 1 to evaluate on all of it")
        return corpus

    def keep(self, task: str, protocol: dict[str, Any], values: Result) -> Result:
        """Store a result in the run's folder. One with the same protocol is replaced."""
        protocol = {"weights": "ema", "network_precision": "float32", "seed": self.seed, **protocol}
        result = {"task": task, **values, "protocol": protocol}
        if self.devices.main:
            self.folder.evaluations.mkdir(exist_ok=True)
            write_json(self.folder.evaluations / f"{task}-{fingerprint(protocol)}.json", result)
        return result
