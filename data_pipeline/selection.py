"""A split without some of its documents. The files stay as they are."""

import numpy as np

from data_pipeline.manifest import SplitInfo, fingerprint
from data_pipeline.shards import Array, Documents, offsets_of
from data_pipeline.split_reader import CheckedSplit


class Selection(CheckedSplit):
    """`left_out` has indices into the whole split.

    `info` describes what is kept, so its checksums name the selection and are not the files'.
    """

    def __init__(self, whole: CheckedSplit, left_out: Array) -> None:
        is_kept = np.ones(whole.info.documents, bool)
        is_kept[left_out] = False
        starts = offsets_of([shard.documents for shard in whole.info.shards])
        self.left_out = left_out
        self._whole = whole
        self._kept = np.split(is_kept, starts[1:-1])
        shards = []
        for number, shard in enumerate(whole.info.shards):
            kept = self._kept[number]
            if not kept.all():
                documents = whole.shard(number)
                changes = {
                    "documents": int(kept.sum()),
                    "tokens": int(documents.lengths[kept].sum()),
                    "text_bytes": int(documents.text_bytes[kept].sum()),
                    "sha256": fingerprint([shard.sha256, np.flatnonzero(~kept).tolist()]),
                }
                shard = shard.model_copy(update=changes)
            shards.append(shard)
        super().__init__(whole.folder, SplitInfo.of(shards), whole._vocab_size)
        self.sound = whole.sound

    def check(self, number: int) -> None:
        self._whole.check(number)

    def _open(self, number: int) -> Documents:
        documents = self._whole._open(number)
        kept = self._kept[number]
        return documents if kept.all() else documents.select(kept)
