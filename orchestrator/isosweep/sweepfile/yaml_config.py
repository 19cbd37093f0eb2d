"""Sets values in a project's YAML config, with the effect that editing those lines by hand would have.

So a value that has an anchor changes wherever an alias refers to it, but a value that is set through an alias or a
merge key changes only there.
"""

import copy
import io
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.resolver import VersionedResolver

from isosweep.errors import InputError
from isosweep.sweepfile.json_text import as_json
from isosweep.sweepfile.yaml_reader import TAG_PREFIX, refuse_no_break_spaces, unquoted_value

_MERGE_KEY = "<<"
_UNTYPED = f"{TAG_PREFIX}str"
_NUMBER_TAGS = (f"{TAG_PREFIX}int", f"{TAG_PREFIX}float")
_MAX_LINE = 2**30

_Slot = tuple[int, int]
"""A place in the tree: the id of a map or a list, and an index into it."""


def split_name(name: str, keys: Iterable[str]) -> tuple[str, str]:
    """Return the key under which a dotted name goes, and the rest of the name. A file's key may have dots itself."""
    matching = [key for key in keys if name == key or name.startswith(f"{key}.")]
    key = max(matching, key=len, default=name.partition(".")[0])
    return key, name[len(key) + 1 :]


class YamlConfig:
    """Holds a YAML file as a tree of nodes. Raises ruamel.yaml's errors for one that is not valid."""

    def __init__(self, content: bytes, source: str) -> None:
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.Resolver = _UntypedResolver
        self._yaml.width = _MAX_LINE
        self._yaml.allow_unicode = False  # The script may read the copy in its locale's encoding.
        self._root: Node = self._yaml.compose(content) or _node_for({})
        self._source = source
        if not isinstance(self._root, MappingNode):
            raise InputError(f"{source}: a config must hold keys and values at its top. Is this the right file?")
        self._defined_at: dict[int, _Slot] = {}
        """Where the file has written out each node, by its id. In any other place, the node is an alias."""
        self._nodes: list[Node] = [self._root]
        self._visit(self._root)

    @property
    def values(self) -> Any:
        """The file's values, with any tags of the project's own left out."""
        return self._build(self._root, {})

    def set(self, name: str, value: Any) -> None:
        """Set the value with that dotted name. Raises `LookupError` if something else is in the way."""
        holder, rest = self._root, name
        while rest:
            key, rest = split_name(rest, _children(holder))
            node = self._own_child(holder, key)
            if not rest:
                self._replace(node, _with_tag_of(node, _node_for(value)))
            elif isinstance(node, ScalarNode) and _scalar_value(node) is None:
                node = self._replace(node, _node_for({}))
            elif isinstance(node, ScalarNode):
                raise LookupError(f"{key} is a single value there, and no section")
            holder = node

    def text(self) -> str:
        """Return the file's text. It has no comments."""
        stream = io.StringIO()
        self._yaml.serialize(self._root, stream)
        return stream.getvalue()

    def _visit(self, holder: Node) -> None:
        for index, item in enumerate(holder.value):
            key, node = item if isinstance(holder, MappingNode) else (None, item)
            if isinstance(key, ScalarNode) and key.style is None:
                refuse_no_break_spaces(key.value, self._source, first_line=key.start_mark.line + 1)
            if id(node) in self._defined_at:
                continue
            self._define(node, holder, index)
            if not isinstance(node, ScalarNode):
                self._visit(node)
            elif node.style is None and node.tag == _UNTYPED:
                _keep_meaning(node)

    def _define(self, node: Node, holder: Node, index: int) -> None:
        self._defined_at[id(node)] = (id(holder), index)
        self._nodes.append(node)

    def _replace(self, old: Node, new: Node) -> Node:
        """Put the new node wherever the old one is, which includes its aliases, and return it."""
        for holder in self._nodes:
            if isinstance(holder, MappingNode):
                holder.value = [(key, new if node is old else node) for key, node in holder.value]
            elif isinstance(holder, SequenceNode):
                holder.value = [new if node is old else node for node in holder.value]
        self._defined_at[id(new)] = self._defined_at[id(old)]
        self._nodes.append(new)
        return new

    def _own_child(self, holder: Node, key: str) -> Node:
        """Return the node under that key, after putting a copy there if it was an alias, inherited or missing."""
        node = _children(holder).get(key)
        if isinstance(holder, SequenceNode):
            if node is None:
                raise LookupError(f"a list there has no item {key}")
            index = int(key)
        else:
            indices = [index for index, (written, _) in enumerate(holder.value) if written.value == key]
            if not indices:
                holder.value.append((_node_for(key), None))
            index = indices[-1] if indices else len(holder.value) - 1
        if node is not None and self._defined_at.get(id(node)) == (id(holder), index):
            return node
        own = _node_for(None) if node is None else copy.copy(node)
        own.value = copy.copy(own.value)
        holder.value[index] = own if isinstance(holder, SequenceNode) else (holder.value[index][0], own)
        self._define(own, holder, index)
        return own

    def _build(self, node: Node, built: dict[int, Any]) -> Any:
        if id(node) not in built:
            if isinstance(node, MappingNode):
                built[id(node)] = {key: self._build(child, built) for key, child in _children(node).items()}
            elif isinstance(node, SequenceNode):
                built[id(node)] = [self._build(child, built) for child in node.value]
            elif isinstance(node, ScalarNode):
                built[id(node)] = _scalar_value(node)
        return built[id(node)]


def _children(holder: Node) -> dict[str, Node]:
    """Return the items of a list by index, or the values of a map by key, with those that it inherits."""
    if isinstance(holder, SequenceNode):
        return {str(index): node for index, node in enumerate(holder.value)}
    inherited: dict[str, Node] = {}
    own = {}
    for key, node in holder.value:
        if key.value == _MERGE_KEY:
            for parent in node.value if isinstance(node, SequenceNode) else [node]:
                inherited = (_children(parent) if isinstance(parent, MappingNode) else {}) | inherited
        elif isinstance(key, ScalarNode):
            own[key.value] = node
    return inherited | own


def _node_for(value: Any) -> Node:
    """Return a node that every version of YAML reads as that value."""
    if isinstance(value, dict):
        return MappingNode(f"{TAG_PREFIX}map", [(_node_for(key), _node_for(item)) for key, item in value.items()])
    if isinstance(value, list):
        return SequenceNode(f"{TAG_PREFIX}seq", [_node_for(item) for item in value], flow_style=True)
    if isinstance(value, str):
        return ScalarNode(_UNTYPED, value, style='"')
    return ScalarNode(_UNTYPED, as_json(value))


def _with_tag_of(old: Node, new: Node) -> Node:
    """Give the new node the old one's own tag, such as `!path`, if both are text, or lists, or maps."""
    is_number_or_placeholder = isinstance(new, ScalarNode) and (new.style is None or not old.value)
    is_standard = str(old.tag).removeprefix(TAG_PREFIX) in ("str", "int", "float", "bool", "null")
    if type(old) is type(new) and not is_number_or_placeholder and not is_standard:
        new.ctag = old.ctag
    return new


def _keep_meaning(node: ScalarNode) -> None:
    """Spell out an unquoted scalar that would otherwise be written with another meaning."""
    as_written = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer]
    if "!!str" in as_written.removesuffix(node.value):
        node.style = '"'
    elif not node.value:
        node.value = "null"


def _scalar_value(node: ScalarNode) -> Any:
    has_type = node.tag in _NUMBER_TAGS or (node.style is None and node.tag == _UNTYPED)
    return unquoted_value(node.value) if has_type else node.value


class _UntypedResolver(VersionedResolver):
    """Takes every scalar for text. An unquoted one is then written as it was read, and a tag like `!!float` stays."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return super().resolve(kind, value, (False, False) if kind is ScalarNode else implicit)
