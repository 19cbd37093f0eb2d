"""YAML text as plain values, with the line that each key is on.

What an unquoted YAML value means to W&B: YAML 1.1, as its client reads it, but `1e-4` is a number.
"""

import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from isosweep.errors import InputError

TAG = "tag:yaml.org,2002:"

_TRUE, _FALSE = "yes|Yes|YES|true|True|TRUE|on|On|ON", "no|No|NO|false|False|FALSE|off|Off|OFF"
_MANTISSA, _EXPONENT = r"(\d[\d_]*\.[\d_]*|\.\d[\d_]*)", r"[eE][-+]?\d+"
_PLAIN = {  # dates are not here: they stay text, since parameters travel as JSON
    "null": "~|null|Null|NULL|",
    "bool": f"{_TRUE}|{_FALSE}",
    "int": r"[-+]?(0b[01][01_]*|0x[0-9a-fA-F][0-9a-fA-F_]*|0[0-7_]*|[1-9][\d_]*(:[0-5]?\d)*)",
    "float": rf"[-+]?({_MANTISSA}({_EXPONENT})?|\d+{_EXPONENT}|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": "<<",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PLAIN.items()), re.ASCII)
MAX_BYTES = 2**20
MAX_NODES = 50_000
MAX_DEPTH = 32

Location = tuple[str | int, ...]


class Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        found = _KIND.fullmatch(value)
        return Tag(suffix=f"{TAG}{found.lastgroup if found else 'str'}")


class Constructor(SafeConstructor):
    def _whole(self, node: ScalarNode) -> int:
        digits, total = node.value.lstrip("+-").replace("_", ""), 0
        for part in digits.split(":"):
            total = total * 60 + int(part, 10 if ":" in digits else 8 if re.fullmatch(r"0\d+", part) else 0)
        return -total if node.value.startswith("-") else total

    def _text(self, node: ScalarNode) -> str:
        """JSON writes a character such as an emoji as two escapes."""
        return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


Constructor.add_constructor(f"{TAG}int", Constructor._whole)
Constructor.add_constructor(f"{TAG}str", Constructor._text)
Constructor.add_constructor(f"{TAG}timestamp", Constructor._text)


@dataclass
class Document:
    source: str
    values: Any
    lines: dict[Location, int] = field(default_factory=dict)
    flags: dict[Location, str] = field(default_factory=dict)
    """The command-line flag that set a key, for keys that did not come from the file."""
    repeated: dict[Location, int] = field(default_factory=dict)
    """For a key that is written twice, the line of the one that is ignored."""
    anchors: set[str] = field(default_factory=set)
    """The top-level keys whose values define one."""

    def problem(self, location: Location, message: str) -> str:
        """`message`, after the file, line and key. A missing key gets the line of the nearest one that holds it."""
        key = ".".join(map(str, location))
        for length in range(len(location), 0, -1):
            if location[:length] in self.flags:
                return f"{self.flags[location[:length]]}: {key}: {message}"
        known = next((location[:n] for n in range(len(location), 0, -1) if location[:n] in self.lines), None)
        return f"{self.source}:{1 if known is None else self.lines[known]}: {key + ': ' if key else ''}{message}"


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a sweep file; `sweep init` writes one.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: a sweep file may be at most 1 MiB. Is this the right file?")
    return parse(_decode(raw, str(path)), str(path))


def parse(text: str, source: str) -> Document:
    yaml, document = YAML(typ="safe", pure=True), Document(source, None)
    yaml.Constructor, yaml.Resolver = Constructor, Resolver
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if (node := yaml.compose(text)) is not None:
                _index(node, (), document, [MAX_NODES])
                document.values = yaml.constructor.construct_document(node)
    except MarkedYAMLError as error:
        unclosed = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        raise InputError(f"{source}:{mark.line + 1}: {_advice(error)}") from None
    except RecursionError:
        raise InputError(f"{source}:1: values may be nested at most {MAX_DEPTH} deep.") from None
    except (YAMLError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{source}:1: not a YAML text file ({str(error).splitlines()[0]}).") from None
    return document


def _decode(raw: bytes, source: str) -> str:
    if raw[:4] in (b"\xff\xfe\0\0", b"\0\0\xfe\xff"):
        encoding = "utf-32"
    elif raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    else:
        encoding = "utf-16-le" if raw[1:2] == b"\0" else "utf-16-be" if raw[:1] == b"\0" else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise InputError(f"{source}:{line}: this line is not UTF-8 text. Save the file as UTF-8.") from None
    # Text pasted from a web page is often indented with no-break spaces, and old editors end a file with Ctrl-Z.
    return re.sub(r"(?m)^[ \xa0]+|(?<=[:,])\xa0", lambda spaces: " " * len(spaces[0]), text.removesuffix("\x1a"))


def _index(node: Node, location: Location, document: Document, budget: list[int]) -> None:
    """Record lines, and refuse aliases that expand without bound before anything is built from them."""
    budget[0] -= 1
    if budget[0] < 0 or len(location) > MAX_DEPTH:
        raise InputError(
            f"{document.source}:{node.start_mark.line + 1}: with its aliases expanded, a sweep file may hold at most "
            f"{MAX_NODES} values, nested at most {MAX_DEPTH} deep."
        )
    if node.anchor and location:
        document.anchors.add(str(location[0]))
    items: list[tuple[str | int, Node, Node]]
    if isinstance(node, MappingNode):
        _settle_keys(node, location, document)
        items = [(str(key.value) if isinstance(key.value, str) else "?", key, value) for key, value in node.value]
    else:
        items = [(n, item, item) for n, item in enumerate(node.value)] if isinstance(node, SequenceNode) else []
    for name, key, value in items:
        document.lines[(*location, name)] = key.start_mark.line + 1
        _index(value, (*location, name), document, budget)


def _settle_keys(node: MappingNode, location: Location, document: Document) -> None:
    """Keys are text, even `on` or `1`. Of two that are equal the last counts, as in W&B."""
    kept: dict[object, tuple[Node, Node]] = {}
    for key, value in node.value:
        is_name = isinstance(key, ScalarNode) and key.value != "<<"
        if is_name:
            key.tag = f"{TAG}str"
        if is_name and key.value in kept:
            document.repeated[(*location, key.value)] = kept[key.value][0].start_mark.line + 1
        kept[key.value if is_name else id(key)] = key, value
    node.value = list(kept.values())


def _advice(error: MarkedYAMLError) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        return "YAML does not allow tabs here. Use spaces."
    if "'{'" in problem and "flow" in str(error.context):
        return 'inside {...} or [...], a value that holds braces needs quotes, as in ["${args}"].'
    return f"not valid YAML ({problem}). Check the indentation, colons, brackets and quotes from this line on."
