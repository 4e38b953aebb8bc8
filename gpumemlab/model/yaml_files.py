"""YAML as text, lists and mappings only, so that `010` and `1:30` keep their meaning and nothing is evaluated."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from .errors import InputError
from .reading import read_text
from .sizes import MiB, split_list

MAX_BYTES = 32 * MiB
NULLS = {"", "~", "null", "Null", "NULL"}
PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")}
HINTS = {"\t": "indent with spaces, not tabs", "\xa0": "it has no-break spaces", "```": "remove the ``` lines"}


@dataclass(slots=True)
class _Plain:
    """What a closed list or mapping holds in place of its nodes."""

    value: Any


class _Loader(Composer, yaml.CBaseLoader):
    """libyaml's parser under PyYAML's composer, as libyaml's own crashes the process on deep nesting.

    Each list and mapping gets its plain value as it closes, so a large file's nodes never pile up.
    """

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        Composer.__init__(self)

    def compose_sequence_node(self, anchor: Any) -> SequenceNode:
        node = super().compose_sequence_node(anchor)
        node.value = _Plain(_sequence(node))
        return node

    def compose_mapping_node(self, anchor: Any) -> MappingNode:
        node = super().compose_mapping_node(anchor)
        node.value = _Plain(_mapping(node))
        return node


def read_yaml(path: Path) -> Any:
    text = read_text(path, MAX_BYTES)
    try:
        values = [_value(node) for node in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        hints = "".join(f" ({hint})" for mark, hint in HINTS.items() if mark in text)
        raise InputError(f"{path} is not valid YAML{hints}: {detail}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    documents = [value for value in values if value is not None]
    if not documents:
        raise InputError(f"{path} is empty")
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} documents, not one")
    return documents[0]


def _refuse(node: Node, problem: object) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {problem}")


def _value(node: Node) -> Any:
    if node.tag not in PLAIN_TAGS:
        raise _refuse(node, "tags (!name) are not read")
    if isinstance(node, ScalarNode):
        is_quoted = bool(node.style)
        return node.value if is_quoted or node.value not in NULLS else None
    if not isinstance(node.value, _Plain):
        raise _refuse(node, "an alias is nested in its own anchor")
    return node.value.value


def _is_blank(node: Node) -> bool:
    """Nothing was written there, not even `""` or `null`."""
    return isinstance(node, ScalarNode) and node.value == "" and not node.style


def _cut_at_comma(before: Node, after: Node) -> bool:
    """Whether only a comma stands between two digits: inside [] and {}, YAML reads 4,096 as two things."""
    if not isinstance(before, ScalarNode) or not isinstance(after, ScalarNode) or before.style or after.style:
        return False
    touching = before.end_mark.index + 1 == after.start_mark.index
    return touching and before.value[-1:].isdigit() and after.value[:1].isdigit()


def _sequence(node: SequenceNode) -> list[Any]:
    items = node.value
    cuts = [_cut_at_comma(*pair) for pair in pairwise(items)]
    if not any(cuts) or not all(isinstance(item, ScalarNode) for item in items):
        return [_value(item) for item in items if not _is_blank(item)]
    as_typed = [items[0].value]  # the size grammar decides where these commas belong
    for cut, item in zip(cuts, items[1:], strict=True):
        as_typed += ["," if cut else ", ", item.value]
    try:
        return split_list("".join(as_typed))
    except InputError as error:
        raise _refuse(node, error) from None


def _mapping(node: Node) -> dict[str, Any]:
    own: dict[str, Any] = {}
    name, previous = "", node
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise _refuse(key, "a key must be a plain word")
        if _is_blank(value) and _cut_at_comma(previous, key):  # the 096 of {size: 4,096}
            own[name] += f",{key.value}"
            previous = key
            continue
        has_own_colon = value.start_mark.index > key.end_mark.index and ":" not in key.value
        if _is_blank(value) and not has_own_colon:  # {count:3}, or the 1 MiB of {size: 1 KiB, 1 MiB}
            raise _refuse(key, f"{key.value!r} has no value: write key: value, with a space, and a list in [ ]")
        name, previous = key.value, value
        if name in own:
            raise _refuse(key, f"'{name}' is given twice")
        own[name] = _value(value)
    merged = _merged(node, own.pop("<<", [])) | own
    return {name: value for name, value in merged.items() if value is not None}


def _merged(node: Node, sources: Any) -> dict[str, Any]:
    """The keys that `<<` brings in. Of several mappings, the first counts."""
    merged: dict[str, Any] = {}
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise _refuse(node, "<< takes a mapping, or a list of them")
        merged = source | merged
    return merged
