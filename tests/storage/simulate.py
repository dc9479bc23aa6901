"""The real loader over a cache that only counts, for corpora and clusters too large to run."""

from collections import OrderedDict

import numpy as np

from orchestra.blocks.loader import Reader, training_batches
from orchestra.blocks.order import share


class _Counting(Reader):
    is_remote, chunk_rows = True, 16384

    def __init__(self, sizes):
        self._sizes, self._starts = sizes, np.append(0, np.cumsum(sizes))
        self._kept, self._room = OrderedDict(), sizes.sum() / 10
        self.fetched, self._gaps = 0, ()

    def fetch_ahead(self, groups):
        for group in groups:
            for block in np.unique(group).tolist():
                self._use(block)

    def gather(self, rows):
        self.fetch_ahead([self.blocks_of(rows)])
        return {}

    def _use(self, block):
        if block not in self._kept:
            size = self._kept[block] = self._sizes[block]
            self.fetched, self._room = self.fetched + size, self._room - size
            while self._room < 0:
                self._room += self._kept.popitem(last=False)[1]
        self._kept.move_to_end(block)


def fetched_share(order, sizes, nodes):
    """What the nodes fetch in an epoch, each with room for a tenth of the corpus, over its size."""
    fetched, steps = 0, range(1, order.steps_per_epoch + 1)
    for node in range(nodes):
        reader = _Counting(np.asarray(sizes))
        for _ in training_batches(reader, order, steps, share(order.batch_size, node, nodes)):
            pass
        fetched += reader.fetched
    return fetched / order.total
