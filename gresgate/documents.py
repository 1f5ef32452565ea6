"""Reads yAML and JSON files as people save them: several documents, a BOM, CRLF, UTF-16."""

from typing import Any

import yaml


def text_of(raw: bytes) -> str:
    return raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")


def documents_in(raw: bytes, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> list[Any]:
    text = text_of(raw)
    if text.lstrip().startswith(("{", "[")):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    return [document for document in yaml.load_all(text, loader) if document is not None]
