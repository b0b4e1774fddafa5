"""Write and find checkpoints, on all ranks together.

The ranks write the parts side by side into a hidden folder. Renaming that folder commits it.
"""

import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.shards import checksum
from data_pipeline.stored import NewerFormatError, flush_to_disk, write_json
from pretrain.checkpoint import INDEX, Checkpoint, Index, Ledger, Part, committed, verified_index
from pretrain.model import save_tensors
from pretrain.training.partition import Partition, Sharded
from pretrain.training.ranks import Ranks

logger = logging.getLogger(__name__)

PART_ELEMENTS = 2**28


def save_checkpoint(
    root: Path,
    ledger: Ledger,
    state: Mapping[str, Sharded],
    partition: Partition,
    keep: int,
    describe: Callable[[Path, str], None],
) -> None:
    """`describe(folder, checksum)` adds the files that let a checkpoint load as a model."""
    ranks, final, partial = partition.ranks, root / f"step-{ledger.step:08d}", root / ".partial"

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def write(number: int, tensors: dict[str, Tensor]) -> Part:
        path = partial / f"part-{number:05d}.safetensors"
        save_tensors(path, tensors)
        return Part(file=path.name, sha256=checksum(path), tensors=list(tensors))

    def commit() -> None:
        content = Index(ledger=ledger, parts=parts).model_dump()
        write_json(partial / INDEX, content | {"checksum": fingerprint(content)})
        describe(partial, fingerprint([part.sha256 for part in parts]))
        partial.rename(final)
        flush_to_disk(root)
        for old in committed(root)[keep:]:
            # Renamed first, so that a kill in the middle leaves no half checkpoint in sight.
            shutil.rmtree(old.rename(partial))

    ranks.on_main(begin)
    groups, parts = _group_into_parts(state, partition), list[Part]()
    for first in range(0, len(groups), ranks.world):
        mine = {}
        for writer, keys in enumerate(groups[first : first + ranks.world]):
            for part, name in keys:
                if (tensor := partition.gather(state[part], name, writer)) is not None:
                    mine[f"{part}/{name}"] = tensor
        written = ranks.each(lambda: write(first + ranks.rank, mine) if mine else None)  # noqa: B023
        parts += [part for part in written if part is not None]
    ranks.on_main(commit)


def _group_into_parts(
    state: Mapping[str, Sharded], partition: Partition
) -> list[list[tuple[str, str]]]:
    """About one part a rank, and small enough that writing needs little memory."""
    total = len(state) * sum(shape.numel() for shape in partition.shapes.values())
    limit = min(PART_ELEMENTS, total / partition.ranks.world)
    groups: list[list[tuple[str, str]]] = []
    size = limit
    for part in state:
        for name, shape in partition.shapes.items():
            if size >= limit:
                groups, size = [*groups, []], 0
            groups[-1].append((part, name))
            size += shape.numel()
    return groups


def newest_sound_checkpoint(root: Path, ranks: Ranks) -> Checkpoint | None:
    """Checks every byte. Damaged checkpoints are set aside if an older one is sound."""
    damaged: dict[Path, str] = {}
    for folder in ranks.on_main(lambda: committed(root)):
        try:
            index = ranks.each(lambda: verified_index(folder, ranks.rank, ranks.world))[0]  # noqa: B023
        except NewerFormatError:
            raise
        except (UserError, FileNotFoundError) as problem:
            damaged[folder] = str(problem)
            continue
        ranks.on_main(lambda: _set_aside(damaged, folder))  # noqa: B023
        return Checkpoint(folder, index)
    if damaged:
        raise UserError(
            f"every checkpoint is damaged ({'; '.join(damaged.values())}); restore one, "
            f"or delete {root} to start the run again"
        )
    return None


def _set_aside(damaged: Mapping[Path, str], sound: Path) -> None:
    for folder, problem in damaged.items():
        aside = folder.with_name(f"damaged-{folder.name}")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
        logger.warning(
            "DAMAGED CHECKPOINT: %s. It is now %s, and the run falls back to %s",
            *(problem, aside.name, sound.name),
        )
