"""The envelope of every journal object: versioned, checksummed, compressed, bounded."""

import hashlib
import json
import struct
from typing import Any

import zstandard

from tune_durable.errors import DamagedJournalError, NewerFormatError, TuneDurableError
from tune_durable.version import __version__

FORMAT_VERSION = 3
MAX_STORED_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 2 << 30
MAX_NESTING = 200
#: From here on, the time that compression takes matters.
LARGE_BYTES = 2 << 20

_MAGIC = b"TUNEDUR\n"
_HEADER = struct.Struct(">8sIQ")
_DIGEST_BYTES = 32
_READ_BYTES = 16 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_QUOTE = ord('"')


def seal(body: bytes) -> bytes:
    packed = compress(body) if len(body) <= MAX_UNPACKED_BYTES else b""
    if not packed or len(packed) + _HEADER.size + _DIGEST_BYTES > MAX_STORED_BYTES:
        raise TuneDurableError(
            f"The experiment's state has grown to {len(body) >> 20} MiB, past the limit of "
            f"{MAX_UNPACKED_BYTES >> 20} MiB ({MAX_STORED_BYTES >> 20} MiB compressed). "
            "Keep large data out of configs, results, the searcher and the scheduler."
        )
    content = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(body)) + packed
    return content + hashlib.sha256(content).digest()


def unseal(data: bytes) -> bytes:
    content = memoryview(data)[:-_DIGEST_BYTES]
    if len(content) < _HEADER.size or not data.startswith(_MAGIC):
        raise DamagedJournalError("it is cut short, or is no journal object")
    # Checked first, so that a flipped bit is never mistaken for a newer format.
    if hashlib.sha256(content).digest() != data[-_DIGEST_BYTES:]:
        raise DamagedJournalError("it is cut short or altered: its checksum does not match")
    _, version, size = _HEADER.unpack_from(content)
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"The experiment is stored in format {version}, and tune_durable {__version__} reads "
            f"format {FORMAT_VERSION}. Upgrade tune_durable. Each trial's result.json and "
            "progress.csv can be read without it."
        )
    return decompress(content[_HEADER.size :], size)


def _dictionary(base: bytes | None) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT) if base else None


def compress(data: bytes, base: bytes | None = None) -> bytes:
    """With `base`, a patch: only what `data` does not share with it takes room."""
    if not base and len(data) < LARGE_BYTES:
        return zstandard.ZstdCompressor(level=3).compress(data)
    # The window and the match tables must reach back over all of the base.
    reach = min(max((len(base or b"") + len(data)).bit_length(), 10), 27)
    # With so many bytes, or a base that takes long to index, speed counts for more than size.
    level = 1 if len(base or data) >= LARGE_BYTES else 3
    options = {"window_log": reach}
    if not base:  # A large result lies in several records and logs, far from each other.
        options |= {"enable_ldm": True, "ldm_min_match": 256, "ldm_hash_rate_log": 10}
    else:
        tables = min(max(reach - (2 if level == 3 else 4), 10), 24)
        # Without a checksum of its own, a patch would unpack against any other base too.
        options |= {"hash_log": tables, "chain_log": tables, "write_checksum": True}
    settings = zstandard.ZstdCompressionParameters.from_level(level, **options)
    packer = zstandard.ZstdCompressor(dict_data=_dictionary(base), compression_params=settings)
    return packer.compress(data)


def decompress(data: bytes | memoryview, size: int, base: bytes | None = None) -> bytes:
    """Unpacks exactly `size` bytes. Memory follows the real content, not what it claims."""
    if not 0 <= size <= MAX_UNPACKED_BYTES:
        raise DamagedJournalError(f"it unpacks past the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
    chunks, left = [], size + 1
    try:
        if zstandard.frame_content_size(data) != size:
            raise DamagedJournalError("it does not unpack to the size that it states")
        reader = zstandard.ZstdDecompressor(dict_data=_dictionary(base)).stream_reader(data)
        while left and (chunk := reader.read(min(left, _READ_BYTES))):
            chunks.append(chunk)
            left -= len(chunk)
    except zstandard.ZstdError as error:
        raise DamagedJournalError(f"it does not unpack: {error}") from None
    if left != 1:
        raise DamagedJournalError("it does not unpack to the size that it states")
    return b"".join(chunks)


def nests_too_deeply(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return False
    # No regular expression: matching a string of many escapes takes memory for each one.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth, in_string = 0, False
    for mark in unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b""):
        if mark == _QUOTE:
            in_string = not in_string
        elif not in_string:
            depth += 1 if mark in b"[{" else -1
            if depth > MAX_NESTING:
                return True
    return False


def fold_deep(value: Any) -> Any:
    """Parsed JSON, in which what lies deeper than the limit has become JSON text, in place.

    Nothing is lost, and code that recurses into the value keeps within Python's stack.
    """
    containers = [value] if isinstance(value, dict | list) else []
    for level in range(1, MAX_NESTING + 1):
        below = []
        for each in containers:
            for key, inner in each.items() if isinstance(each, dict) else enumerate(each):
                if not isinstance(inner, dict | list):
                    continue
                if level == MAX_NESTING:
                    each[key] = json.dumps(inner)
                else:
                    below.append(inner)
        containers = below
    return value


def parse_json(text: bytes) -> Any:
    if nests_too_deeply(text):
        raise DamagedJournalError(f"it nests past the limit of {MAX_NESTING} levels")
    try:
        return json.loads(text.decode())
    except ValueError as error:
        raise DamagedJournalError(f"it holds malformed JSON: {error}") from None
