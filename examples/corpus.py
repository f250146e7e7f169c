"""The text that the examples train on."""

from __future__ import annotations

import codecs
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

# UTF-32's marks come first, because one of them begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path | None = None, at_least: int = 1) -> str:
    """A file's text as editors save it, or Python's own language reference. A `ValueError` is one line for the user."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    if text is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8.")
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if len(text) < at_least:
        raise ValueError(f"{path} is too short: it has {len(text)} characters, and training needs {at_least}.")
    return text


def _decode(data: bytes) -> str | None:
    encodings = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)][:1]
    if not encodings and b"\0" in data:  # UTF-16 without a mark: each ASCII character has a zero on the same side.
        encodings = ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        return None if "\0" in text else text
    return None


def encode(text: str) -> tuple[Tensor, int]:
    """One token for each character, and the size of the vocabulary."""
    vocabulary = {character: index for index, character in enumerate(sorted(set(text)))}
    return torch.tensor([vocabulary[character] for character in text]), len(vocabulary)


def sample(tokens: Tensor, count: int, length: int, generator: torch.Generator) -> Tensor:
    """Random windows of `length` tokens."""
    starts = torch.randint(len(tokens) - length + 1, (count, 1), generator=generator)
    return tokens[starts + torch.arange(length)]
