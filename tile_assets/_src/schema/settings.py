"""The settings that shape the tables, which the output remembers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    max_configs: int = 500
    dedupe: bool = False
    on_bad_file: str = "fail"

    def __str__(self) -> str:
        """Spell the settings as flags."""
        flags = []
        for name, value in vars(self).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                flags.append(f"--{flag} {value}")
        return " ".join(flags)
