"""YAML as text, lists and mappings only, so that `010` and `1:30` keep their meaning and nothing is evaluated."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..model.errors import InputError
from ..model.reading import read_bytes
from ..model.sizes import MiB

MAX_BYTES = 32 * MiB
MAX_DEPTH = 20
NULLS = {"", "~", "null", "Null", "NULL"}


def read_yaml(path: Path) -> Any:
    """Built from libyaml's events: its own builder recurses on the C stack, and PyYAML's is five times slower."""
    import yaml

    parser = yaml.CBaseLoader(content := read_bytes(path, MAX_BYTES))
    anchors: dict[str, Any] = {}
    scalar, next_event = yaml.ScalarEvent, parser.get_event

    def refuse(event: Any, problem: str) -> InputError:
        return InputError(f"{path}, line {event.start_mark.line + 1}: {problem}")

    def build(event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise refuse(event, f"*{event.anchor} is not defined")
            return anchors[event.anchor]
        if depth > MAX_DEPTH or event.tag:
            raise refuse(event, "tags (!name) are not read" if event.tag else f"nested over {MAX_DEPTH} levels deep")
        value: Any
        if kind is scalar:
            value = None if event.value in NULLS else event.value
        elif kind is yaml.SequenceStartEvent:
            value = []
            while type(item := next_event()) is not yaml.SequenceEndEvent:
                if (built := build(item, depth + 1)) is not None:
                    value.append(built)
        else:
            value = {}
            while type(key := next_event()) is scalar:
                if key.value in value:
                    raise refuse(key, f"'{key.value}' is given twice")
                value[key.value] = build(next_event(), depth + 1)
            if type(key) is not yaml.MappingEndEvent:
                raise refuse(key, "a key must be a plain word")
            if isinstance(value.get("<<"), dict):
                value = value.pop("<<") | value
            if None in value.values():
                value = {name: item for name, item in value.items() if item is not None}
        if event.anchor:
            anchors[event.anchor] = value
        return value

    try:
        documents = []
        while event := next_event():
            if type(event) is yaml.DocumentStartEvent and (document := build(next_event(), 0)) is not None:
                documents.append(document)
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        hints = {
            b"\t": "indent with spaces, not tabs",
            b"\xc2\xa0": "it has no-break spaces",
            b"```": "remove the ``` lines",
        }
        hint = "".join(f" ({text})" for mark, text in hints.items() if mark in content)
        raise InputError(f"{path} is not valid YAML{hint}: {detail}") from None
    if len(documents) != 1:
        raise InputError(f"{path} holds {len(documents)} documents, not one" if documents else f"{path} is empty")
    return documents[0]
