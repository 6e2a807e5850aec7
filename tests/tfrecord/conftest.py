import numpy as np
import pytest

from tests import needs
from tile_assets import tfrecord


@pytest.fixture(scope="session")
def tf():
    needs.extra("tensorflow")
    import tensorflow

    return tensorflow


@pytest.fixture
def varied():
    """Records with every type, and with shapes that are fixed, varying and empty."""
    rng = np.random.default_rng(0)
    return [
        {
            "id": index,
            "image": rng.random((index % 3, 4, 2), np.float32),
            "image_shape": np.array([7, 7], np.int32),
            "image/shape": f"a name that looks like ours {index}",
            "fixed": np.asfortranarray(rng.random((2, 3)).astype(">f4")),
            "integers": rng.integers(-(2**63), 2**63, 10 * index)
            >> rng.integers(0, 64, 10 * index),
            "flag": index % 2 == 0,
            "words": ["é", "", "x" * 200][: index % 4],
            "raw": b"\xff\x00" * index,
            "never": np.zeros((0, 2), np.int64),
        }
        for index in range(10)
    ]


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two collections that share some features. Ids are negative in the small one."""
    root = tmp_path_factory.mktemp("pair")
    large = (
        {"id": i, "vector": [1.0, 2.0], "edges": np.ones((i % 3, 2), int)} for i in range(1200)
    )
    small = (
        {"id": -1 - i, "vector": [30.0, 20.0], "tag": "t", "weights": [1.0, 1.0]} for i in range(40)
    )
    tfrecord.write(large, root / "large", examples_per_file=250, names={"vector": ["a", "b"]})
    tfrecord.write(small, root / "small", compression="gzip", names={"vector": ["c", "b"]})
    return root


@pytest.fixture
def twins(tmp_path):
    """Two collections of the same examples, sharded differently, that disagree on `y`."""
    left = ({"id": i, "gap": None, "y": i, "image": [1, 2]} for i in range(5))
    right = ({"id": i, "gap": None, "y": -i, "text": f"no. {i}"} for i in range(5))
    tfrecord.write(left, tmp_path / "one", examples_per_file=2)
    tfrecord.write(right, tmp_path / "two", examples_per_file=3)
    return {"left": tmp_path / "one", "right": tmp_path / "two"}
