"""The file: a zip archive whose comment is the SHA-256 of every byte before it. It is replaced atomically."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from stridewise.errors import StridewiseError

FORMAT = 1
_DOCUMENT, _KIND = "program.json", "stridewise program"
_DIGEST = 2 * hashlib.sha256().digest_size
_CHUNK = 1 << 20


def write(path: str | os.PathLike[str], document: dict[str, Any], members: Mapping[str, Any]) -> None:
    """Each member is bytes, which are compressed, or an array of them."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise StridewiseError(f"expected the path of a file, found a folder or a device at {os.fspath(path)}")
    partial = target.with_name(f".stridewise-{os.urandom(8).hex()}")
    try:
        with partial.open("xb+") as file:
            with zipfile.ZipFile(file, "w") as archive:
                text = json.dumps({"kind": _KIND, "format": FORMAT} | document, separators=(",", ":"))
                archive.writestr(zipfile.ZipInfo(_DOCUMENT), text, zipfile.ZIP_DEFLATED)
                for name, content in members.items():
                    method = zipfile.ZIP_DEFLATED if type(content) is bytes else zipfile.ZIP_STORED
                    archive.writestr(zipfile.ZipInfo(name), memoryview(content), method)
                archive.comment = b"0" * _DIGEST
            file.write(_digest(file))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:  # It would name the partial file.
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The document and the other members, once the whole file has been verified."""
    name = os.fspath(path)
    with open(name, "rb") as file:
        start = file.read(64)
        if _DOCUMENT.encode() not in start and len(start) == 64:
            raise StridewiseError(f"expected a file from Program.save, found something else in {name}")
        if _digest(file) != file.read():
            raise StridewiseError(
                f"{name} is truncated or corrupt: its checksum does not match. Copy or save it again."
            )
        with zipfile.ZipFile(file) as archive:
            document = json.loads(archive.read(_DOCUMENT))
            if document["format"] > FORMAT:
                raise StridewiseError(
                    f"expected a file of format {FORMAT} or older, found format {document['format']} in "
                    f"{name}. It was saved by a newer Stridewise: upgrade to load it."
                )
            return document, {each: archive.read(each) for each in archive.namelist() if each != _DOCUMENT}


def _digest(file: IO[bytes]) -> bytes:
    """Of all but the comment, at whose start it leaves the file."""
    digest, left = hashlib.sha256(), file.seek(0, os.SEEK_END) - _DIGEST
    file.seek(0)
    while left > 0 and (chunk := file.read(min(left, _CHUNK))):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()
