"""The official archives: where they are, what they hold, and whom to credit."""

from dataclasses import dataclass

from tile_assets._src.schema.collections import Collection
from tile_assets._src.storage.local_path import LocalPath

# The bucket behind download.tensorflow.org, which has no certificate under its own name.
BASE_URL = "https://storage.googleapis.com/download.tensorflow.org/data/tpu_graphs/v0"

CREDIT = """\
TpuGraphs is published under CC BY 4.0: https://creativecommons.org/licenses/by/4.0/
If you use it, cite:
  Phothilimthana, Abu-El-Haija, Cao, Fatemi, Burrows, Mendis and Perozzi.
  TpuGraphs: A Performance Prediction Dataset on Large Tensor Computational Graphs.
  NeurIPS 2023, Datasets and Benchmarks. arXiv:2308.13490"""


@dataclass(frozen=True)
class Archive:
    collection: Collection
    split: str

    @property
    def name(self) -> str:
        return f"npz_{self.collection.name}_{self.split}.tar"

    @property
    def folders(self) -> tuple[str, ...]:
        """The folders that hold its files, below `npz`."""
        return (*self.collection.folders, self.split)

    def folder_in(self, target: LocalPath) -> LocalPath:
        return target.joinpath("npz", *self.folders)

    def receipt_in(self, target: LocalPath) -> LocalPath:
        """Return the file that records the sizes and checksums of its unpacked files."""
        return target / ".download" / f"{self.name}.json"
