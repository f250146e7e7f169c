"""The text that the examples train on."""

from __future__ import annotations

import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path | None = None, at_least: int = 1) -> str:
    """A file's text as editors save it, or Python's own language reference. A `ValueError` is one line for the user."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    import charset_normalizer  # Only here, so that the framework examples run without the demo's extra.

    try:
        # The default threshold refuses short texts that are rich in symbols.
        found = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=1.0).best()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    if found is None or "\0" in str(found):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252; save it as UTF-8.")
    text = unicodedata.normalize("NFC", str(found).replace("\r\n", "\n").replace("\r", "\n"))
    if len(text) < at_least:
        raise ValueError(f"{path} is too short: it has {len(text)} characters, and training needs {at_least}.")
    return text


def encode(text: str) -> tuple[Tensor, int]:
    """One token for each character, and the size of the vocabulary."""
    vocabulary = {character: index for index, character in enumerate(sorted(set(text)))}
    return torch.tensor([vocabulary[character] for character in text]), len(vocabulary)


def sample(tokens: Tensor, count: int, length: int, generator: torch.Generator) -> Tensor:
    """Random windows of `length` tokens."""
    starts = torch.randint(len(tokens) - length + 1, (count, 1), generator=generator)
    return tokens[starts + torch.arange(length)]
