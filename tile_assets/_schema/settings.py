"""The settings that shape the tables, which the output remembers."""

from dataclasses import asdict, dataclass
from typing import Any

from tile_assets._errors import TileAssetsError

BAD_FILE_POLICIES = ("fail", "skip")


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    max_configs: int = 500
    dedupe: bool = False
    on_bad_file: str = "fail"

    def __post_init__(self) -> None:
        if self.max_configs < 0:
            raise TileAssetsError(
                f"max_configs is {self.max_configs}. Give a positive number, or 0 for all configs."
            )
        if self.on_bad_file not in BAD_FILE_POLICIES:
            raise TileAssetsError(f"on_bad_file is {self.on_bad_file!r}. Use fail or skip.")

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return (
            f"--seed {self.seed} --max-configs {self.max_configs} "
            f"--{'' if self.dedupe else 'no-'}dedupe --on-bad-file {self.on_bad_file}"
        )
