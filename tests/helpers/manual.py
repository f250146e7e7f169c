"""The Python blocks of the manual."""

import re

_BLOCK = re.compile(r"^```python( continued)?\n(.*?)^```\n(?:\n```text output\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def python_blocks(page):
    """Each block, with what the page says that it prints. A continued one is joined to the one before it."""
    blocks = []
    for is_continued, code, output in _BLOCK.findall(page.read_text("utf-8")):
        earlier = blocks.pop()[0] if is_continued else ""
        blocks.append((earlier + code, output))
    return blocks


def block_with(word, page):
    (code,) = [code for code, _ in python_blocks(page) if word in code]
    return code
