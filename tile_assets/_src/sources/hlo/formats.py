"""Detect a file's format from its content, and read the programs in it."""

import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from isal import igzip, isal_zlib

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.sources.hlo.hlo_text import parse
from tile_assets._src.sources.hlo.module_texts import ModuleText, module_texts
from tile_assets._src.sources.hlo.protos import Program, is_message, programs_in
from tile_assets._src.utils.sizes import format_size
from tile_assets._src.utils.text import decode_text

_HEAD, _BLOCK = 1 << 16, 1 << 22
_LIMIT = 2 * 10**9
"""The most bytes of a file, after inflating. Protobuf's own limit is a little higher."""
_MARKERS = [
    word.encode(encoding)
    for word in ("HloModule", "ENTRY", "ROOT ", " parameter(")
    for encoding in ("utf-8", "utf-16-le")
]
"""Any HLO text has one of these."""
_OPCODES = (b"\x12\x09parameter", b"\x12\x08constant")
"""A message that has a module has one of these fields near its start."""
_LENGTH_PREFIX = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f](?=\n)")
_MLIR = re.compile(r"^[ \t]*+(module (@|\{|attributes)|func\.func )|\b(stablehlo|mhlo)\.\w", re.M)
_MLIR_BYTECODE = b"ML\xefR"
_TEXT_PROTO = re.compile(r'^[ \t]*+"?(entry_computation_name|entryComputationName)"?: "', re.M)
_open_gzip: Any = igzip.open
_GZIP_ERRORS: Any = (igzip.BadGzipFile, EOFError, zlib.error, isal_zlib.error)
_FORMS = (
    "HLO text, or a serialized HloModuleProto, HloProto, HloSnapshot, HloUnoptimizedSnapshot, "
    "TuningData or ModuleTuningData"
)


class NotHloError(TileAssetsError):
    """The file is something else, rather than a damaged program."""


class OtherFormError(NotHloError):
    """The file has a program, in a form that is not read."""


def programs_of(path: Path) -> Sequence[Program | TileAssetsError]:
    """Return a file's programs, with an error in the place of each that cannot be parsed."""
    if path.is_fifo():
        raise TileAssetsError(f"{path} is a pipe, which cannot be read twice. Save it as a file.")
    head = _read(path, _HEAD)
    has_opcodes = any(each in head for each in _OPCODES)
    # An HloUnoptimizedSnapshot may start with its length, and be followed by its arguments.
    if has_opcodes and (prefix := _LENGTH_PREFIX.match(head)):
        length = sum((byte & 127) << 7 * at for at, byte in enumerate(prefix[0]))
        if found := programs_in(_read(path, min(prefix.end() + length, _LIMIT))[prefix.end() :]):
            return found
    # Each of the messages starts with its field 1, as a text may with a newline.
    is_binary_message = (
        head.startswith(b"\n")
        and bool(re.search(rb"[\x01-\x08]", head))
        and not head.lstrip().startswith(b"HloModule ")
    )
    if is_binary_message or (has_opcodes and _LENGTH_PREFIX.match(head)):
        return _from_message(path, is_ours=has_opcodes or ".hlo" in path.name)
    if _has_hlo_text(path):
        text = "\n".join(decode_text(_read(path, _LIMIT)).replace("\xa0", " ").splitlines())
        if parsed := [_from_text(path, each) for each in module_texts(text)]:
            return parsed
    raise _not_hlo(path, head)


def _from_message(path: Path, *, is_ours: bool) -> list[Program]:
    """`is_ours` says whether the file looks like XLA's, so that a fault in it must be reported."""
    error = TileAssetsError if is_ours else NotHloError
    if sum(map(len, _blocks(path, error))) > _LIMIT:
        raise error(_too_large(path))
    content = _read(path, _LIMIT)
    if found := programs_in(content):
        return found
    if is_ours and not is_message(content):
        raise error(f"{path} is a protobuf message that is cut short. Copy it again.")
    raise error(f"{path} is a protobuf message of another kind. Give {_FORMS}.")


def _has_hlo_text(path: Path) -> bool:
    """Look through a file in bounded memory. Raises if it is unreadable or over the limit."""
    is_found, size, tail = False, 0, b""
    try:
        for block in _blocks(path, NotHloError):
            is_found = is_found or any(
                each in tail + block[:64] or each in block for each in _MARKERS
            )
            size, tail = size + len(block), block[-64:]
        if size > _LIMIT:
            raise NotHloError(_too_large(path))
    except NotHloError as error:
        raise (TileAssetsError if is_found else NotHloError)(*error.args) from None
    return is_found


def _too_large(path: Path) -> str:
    return (
        f"{path} holds over {format_size(_LIMIT)}, which is the limit for one file. Dump each "
        "module into a file of its own, without large constants."
    )


def _not_hlo(path: Path, head: bytes) -> NotHloError:
    text = head.decode(errors="replace")
    if _TEXT_PROTO.search(text):
        return OtherFormError(f"{path} is an HLO proto in text or JSON form. Give {_FORMS}.")
    if head.startswith(_MLIR_BYTECODE) or _MLIR.search(text):
        return OtherFormError(
            f'{path} is StableHLO or other MLIR, not HLO. From JAX, save lowered.as_text("hlo") '
            "or use hlo.from_jax. Otherwise compile it with XLA_FLAGS=--xla_dump_to=FOLDER."
        )
    return NotHloError(f"{path} is {'not an XLA program' if head else 'empty'}. Give {_FORMS}.")


def _read(path: Path, most: int) -> bytes:
    error = TileAssetsError if ".hlo" in path.name else NotHloError
    return b"".join(_blocks(path, error, most))[:most]


def _blocks(path: Path, error: type[TileAssetsError], most: int | None = None) -> Iterator[bytes]:
    """Yield a file's content until it is past `most` bytes. A damaged gzip file raises `error`."""
    most, size = _LIMIT if most is None else most, 0
    try:
        with path.open("rb") as raw:
            # Gzip is what --xla_dump_compress_protos writes.
            file: IO[bytes] = _open_gzip(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while size <= most and (block := file.read(min(max(size, 1024), _BLOCK))):
                size += len(block)
                yield block
    except _GZIP_ERRORS as cause:
        if most > _HEAD or not size:  # What there is of its start still tells the file's kind.
            raise error(f"{path} is a damaged gzip file: {cause}. Copy it again.") from None
    except OSError as cause:
        raise TileAssetsError(f"{path} cannot be read: {cause}. Give {_FORMS}.") from None


def _from_text(path: Path, module: ModuleText) -> Program | TileAssetsError:
    try:
        content, left_out = parse(*module)
        if not (found := programs_in(content)):
            raise ValueError("a name in it is not UTF-8")
        if not re.search(r"\bENTRY\s", module.text) and _lacks_its_entry(found[0].module):
            raise ValueError(
                "it has no ENTRY computation, and its last one does not look like the entry. If it "
                "is, write ENTRY before it"
            )
    except ValueError as error:
        named = re.match(r"\s*+HloModule\s++([\w.%-]{1,200})", module.text)
        return TileAssetsError(
            f"{path} cannot be read as HLO text, in the module {named[1] + ' ' if named else ''}"
            f"from line {module.first_line}: {error}. Check that it is complete. If another "
            "version of XLA wrote it, dump it with --xla_dump_hlo_as_proto."
        )
    return found[0]._replace(left_out=tuple(left_out))


def _lacks_its_entry(module: Any) -> bool:
    """Whether a module without the word ENTRY seems cut short between two computations.

    It does if its last computation differs from its header, or has only scalars as a reducer does.
    """
    last = next(c for c in module.computations if c.name == module.entry_computation_name)
    signatures = [
        [(s.element_type, [*s.dimensions], len(s.tuple_shapes)) for s in (*p.parameters, p.result)]
        for p in (module.host_program_shape, last.program_shape)
    ]
    has_arrays = any(each.shape.dimensions for each in last.instructions)
    return signatures[0] != signatures[1] or (
        len(last.program_shape.parameters) > 1 and not has_arrays
    )
