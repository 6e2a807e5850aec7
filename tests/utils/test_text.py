import random

import pytest

from tile_assets._src.utils.text import decode_text

IDS = ["a", "net_-1bae27a41d70f4dc", "ação", "naïve€", "Größe", "x__--..1", "模型_1"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
def test_a_table_of_numbers_reads_as_it_was_written(encoding):
    rng = random.Random(0)
    for _ in range(100):
        names = rng.sample(IDS[:-1] if encoding == "cp1252" else IDS, rng.randint(1, 2))
        count = rng.choice([1, 3, 100])
        rows = [(name, str(n), f"{rng.random():.4f}") for name in names for n in range(count)]
        lines = map(rng.choice(",;\t|").join, [("file_id", "config_id", "prediction"), *rows])
        text = rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])
        assert decode_text(text.encode(encoding)) == text
