"""Writes the agent's files so that no reader sees half of one."""

from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces the file in one step, unless it is right already.

    The draft's suffix hides it from a runtime that watches for specs.
    """
    if path.exists() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)
