"""The official names of the feature columns and opcodes, in array order."""

import csv
from importlib import resources

_TEXT = (resources.files(__package__) / "names.csv").read_text()
_ROWS = list(csv.DictReader(_TEXT.splitlines()))


def _names(kind: str) -> tuple[str, ...]:
    return tuple(row["name"] for row in _ROWS if row["kind"] == kind)


NODE_FEATURES = _names("node_feat")
CONFIG_FEATURES = _names("config_feat")
LAYOUT_SLOTS = _names("node_config_feat")
OPCODES = _names("node_opcode")
OPCODE_COLUMNS = tuple(f"opcode_{name.replace('-', '_')}" for name in OPCODES)

TYPE_PREFIX = "shape_element_type_is_"
ELEMENT_TYPES = tuple(
    name.removeprefix(TYPE_PREFIX) for name in NODE_FEATURES if name.startswith(TYPE_PREFIX)
)
MAX_RANK = 6
"""How many dimensions of a tensor the features record."""
DIMENSIONS = tuple(f"shape_dimensions_{axis}" for axis in range(MAX_RANK))
OWN_LAYOUT = tuple(f"layout_minor_to_major_{axis}" for axis in range(MAX_RANK))

CONFIGURABLE = ("convolution", "dot", "reshape")
"""The opcodes whose layouts a layout config chooses."""
OPCODE_IDS = {name: number for number, name in enumerate(OPCODES)}


PROGRAM_ARRAY = "program_utf8"
"""An npz file of your own may name its program in this array, as the bytes of UTF-8 text."""
