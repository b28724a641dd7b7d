"""Top-N on a GPU, where scoring every item for a block of users is one matrix product."""

import numpy as np
import scipy.sparse
import torch

from rankfold.base.arrays import Array
from rankfold.kernels.cpu.ranking import NO_ITEM
from rankfold.kernels.gpu.runtime import download, upload
from rankfold.kernels.threads import slices

_SCORES_PER_BLOCK = 1 << 26


class GpuRanker:
    """As `Ranker.best`. Scores are float64, which no setting of PyTorch rounds to TF32."""

    def __init__(self, items: Array, bonus: Array) -> None:
        self._items, self._bonus = upload(items, np.float64), upload(bonus, np.float64)

    def best(self, users: Array, n: int, rated: scipy.sparse.csr_array | None, rows: Array) -> Array:
        chosen = []
        for block in slices(len(users), max(_SCORES_PER_BLOCK // len(self._items), 1)):
            scores = torch.addmm(self._bonus, upload(users[block], np.float64), self._items.T)
            if rated is not None and (known := np.flatnonzero(rows[block] >= 0)).size:
                lists = rated[rows[block][known]]
                who = upload(known).repeat_interleave(upload(np.diff(lists.indptr), np.int64), output_size=lists.nnz)
                scores[who, upload(lists.indices)] = -torch.inf
            top, items = scores.topk(n)
            chosen.append(items.int().masked_fill_(top == -torch.inf, NO_ITEM))
        return download(torch.cat(chosen))
