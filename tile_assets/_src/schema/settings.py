"""The settings that shape the tables, which the output remembers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    max_configs: int = 500
    dedupe: bool = False
    on_bad_file: str = "fail"

    def __str__(self) -> str:
        return (
            f"--seed {self.seed} --max-configs {self.max_configs} "
            f"--{'' if self.dedupe else 'no-'}dedupe --on-bad-file {self.on_bad_file}"
        )
