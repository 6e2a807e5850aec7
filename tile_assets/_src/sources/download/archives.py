"""The official archives: where they are, what they hold, and whom to credit."""

from dataclasses import dataclass

from tile_assets._src.schema.collections import Collection
from tile_assets._src.storage.local_path import LocalPath

_HOME = "download.tensorflow.org/data/tpu_graphs/v0"
# The bucket behind that host, which has no certificate under its own name.
BASE_URL = f"https://storage.googleapis.com/{_HOME}"
OFFICIAL_URLS = (BASE_URL, *(f"{scheme}://{_HOME}" for scheme in ("http", "https")))

SHA256 = {
    "npz_tile_xla_train.tar": "ef5c9b5a2e14ac5eb0c83e1f6421fe177e53fa72a65268ec58dcefa342fe25de",
    "npz_tile_xla_valid.tar": "2a56dc731f59f6ffa7d312e8d07aa15307c136dd6bc3bb7bc04dc5fa6d526803",
    "npz_tile_xla_test.tar": "a10487a99f33a1a64093507a02be1fe6006fc4480094d36549b00fbec87007d5",
}
"""Second-hand: Google publishes none, and Jonghu/jev-ml-compiler-eval recorded these."""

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
