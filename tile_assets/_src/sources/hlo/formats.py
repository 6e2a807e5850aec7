"""Detect a file's format from its content, and read the programs in it."""

import gzip
import re
import zlib
from pathlib import Path

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.sources.hlo.hlo_text import parse
from tile_assets._src.sources.hlo.protos import Program, is_message, programs_in
from tile_assets._src.utils.text import decode_text

_HEAD = 1 << 16
_LIMIT = 2**31 - 1
"""Protobuf's."""
# A module may follow pasted comments.
_HLO = re.compile(
    r"(?:\s|//.*|/\*(?s:.*?)\*/)*+"
    r"(?:HloModule\s|ENTRY\s|%?[\w.-]+ (?:\(.*\) -> .* )?\{\s*\n.* = )"
)
_MLIR = re.compile(r"^\s*(module (@|\{|attributes)|func\.func )|\b(stablehlo|mhlo)\.\w", re.M)
_MLIR_BYTECODE = b"ML\xefR"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_FORMS = "HLO text, or a serialized HloModuleProto, HloProto, TuningData or ModuleTuningData"


class NotHloError(TileAssetsError):
    """The file is something else, rather than a damaged program."""


def programs_of(path: Path) -> list[Program]:
    head = _content(path, _HEAD)
    while len(head) > _HEAD // 2 and head[-1] >= 0x80:  # It may end inside a character.
        head = head[:-2]
    text = decode_text(head)
    is_text = bool(text) and not _CONTROL_CHARACTER.search(text)
    # Each of the messages starts with its field 1, as a text may with a newline.
    if head.startswith(b"\n") and (found := programs_in(_content(path, _LIMIT))):
        return found
    if _HLO.match(text.replace("\xa0", " ").replace("\r\n", "\n")):
        return _from_text(path, decode_text(_content(path, _LIMIT)))
    if is_text and (header := re.search(r"^\s*?HloModule\s", text, re.M)):
        line = text.count("\n", 0, header.end() - 1) + 1
        raise NotHloError(f"{path} has other text before its HloModule at line {line}. Cut that.")
    if re.search(r'^\s*"?(entry_computation_name|entryComputationName)"?: "', text, re.M):
        raise NotHloError(f"{path} is an HLO proto in text or JSON form. Give {_FORMS}.")
    if head.startswith(_MLIR_BYTECODE) or (is_text and _MLIR.search(text)):
        raise NotHloError(
            f'{path} is StableHLO or other MLIR, not HLO. From JAX, save lowered.as_text("hlo") '
            "or use hlo.from_jax. Otherwise compile it with XLA_FLAGS=--xla_dump_to=FOLDER."
        )
    if head.startswith(b"\n") and not is_text:
        if not is_message(_content(path, _LIMIT)):
            raise TileAssetsError(f"{path} is a protobuf message that is cut short. Copy it again.")
        raise (TileAssetsError if ".hlo.pb" in path.name else NotHloError)(
            f"{path} is a protobuf message of another kind. Give {_FORMS}."
        )
    raise NotHloError(f"{path} is {'not an XLA program' if head else 'empty'}. Give {_FORMS}.")


def _content(path: Path, limit: int) -> bytes:
    if path.is_fifo():
        raise TileAssetsError(f"{path} is a pipe, which cannot be read twice. Save it as a file.")
    try:
        with path.open("rb") as file:
            if file.peek(2)[:2] == b"\x1f\x8b":  # As --xla_dump_compress_protos writes.
                with gzip.open(file) as inflated:
                    return inflated.read(limit)
            return file.read(min(limit, path.stat().st_size))
    except (OSError, EOFError, zlib.error) as error:
        raise TileAssetsError(f"{path} cannot be read: {error}. Give {_FORMS}.") from None


def _from_text(path: Path, text: str) -> list[Program]:
    text = "\n".join(text.replace("\xa0", " ").splitlines())
    starts = [found.start() for found in re.finditer(r"^\s*HloModule\s", text, re.M)][1:]
    programs = []
    for start, end in zip([0, *starts], [*starts, len(text)], strict=True):
        try:
            # In a truncated file, the parser would take the last computation for the entry.
            if not re.search(r"\bENTRY\s", text[start:end]):
                raise ValueError("a module has no ENTRY computation")
            module, left_out = parse("\n" * text.count("\n", 0, start) + text[start:end])
            if not (found := programs_in(module)):
                raise ValueError("a name in it is not UTF-8")
            programs.append(found[0]._replace(left_out=tuple(left_out)))
        except ValueError as error:
            raise TileAssetsError(
                f"{path} cannot be read as HLO text: {error}. Check that it is whole. If another "
                "version of XLA wrote it, dump it with --xla_dump_hlo_as_proto."
            ) from None
    return programs
