"""The audio workload, with NaN in its blocks' padding. Workers import it from here."""

from dataclasses import replace

import numpy as np

from orchestra import Rows
from orchestra.workloads.audio import Audio, AudioSource


class NanPaddedSource(AudioSource):
    def read(self, piece, metadata):
        for item in super().read(piece, metadata):
            if isinstance(item, Rows):
                features, length = item.columns["features"].copy(), item.columns["length"]
                features[np.arange(features.shape[1]) >= length[:, None]] = np.nan
                item = replace(item, columns={"features": features, "length": length})
            yield item


class NanPadded(Audio):
    def source(self):
        return NanPaddedSource(self.config.data)
