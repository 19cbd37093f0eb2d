"""Reads YAML into plain Python values, and records the line that each key is on.

An unquoted value means what it does to W&B, whose client reads YAML 1.1, except that `1e-4` is a number.
ruamel.yaml decodes the file. It accepts UTF-8, and UTF-16 with a byte-order mark.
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
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from isosweep.errors import InputError

MAX_BYTES = 2**20
MAX_NODES = 50_000
MAX_DEPTH = 32

Location = tuple[str | int, ...]
"""The keys and list indices that lead from the top of a file to a value."""

TAG_PREFIX = "tag:yaml.org,2002:"
_MANTISSA = r"(\d[\d_]*\.[\d_]*|\.\d[\d_]*)"
_EXPONENT = r"[eE][-+]?\d+"
_PATTERN_BY_TYPE = {  # Dates are left out. They stay text, because parameters are sent as JSON.
    "null": "~|null|Null|NULL|",
    "bool": "yes|Yes|YES|true|True|TRUE|on|On|ON|no|No|NO|false|False|FALSE|off|Off|OFF",
    "int": r"[-+]?(0b[01][01_]*|0x[0-9a-fA-F][0-9a-fA-F_]*|0[0-7_]*|[1-9][\d_]*(:[0-5]?\d)*)",
    "float": rf"[-+]?({_MANTISSA}({_EXPONENT})?|\d+{_EXPONENT}|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": "<<",
}
_UNQUOTED_TYPE = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERN_BY_TYPE.items()), re.ASCII)
_MISPLACED_NO_BREAK_SPACE = re.compile(r"(?m)(^[ -]*|[:,] *)\xa0|\xa0(#|\r?$)")
"""Matches a no-break space in an indent, after a dash, colon or comma, or at the end of a value."""


class ExponentNumber(float):
    """Marks a number that was written with an exponent, such as `1e3`, which says nothing of whether it is whole."""


@dataclass
class Document:
    """Holds the values of a YAML file, and where each of its keys was written."""

    source: str
    """The file's name, as messages show it."""
    values: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    """The line of each key and list item, counted from 1."""
    flags: dict[Location, str] = field(default_factory=dict)
    """The command-line flag that set a key, for keys that did not come from the file."""
    duplicate_lines: dict[Location, int] = field(default_factory=dict)
    """For a key that is written twice, the line of the one that is ignored."""
    anchor_keys: set[str] = field(default_factory=set)
    """The top-level keys under which a YAML anchor is defined."""
    has_lines: bool = True
    """Whether the values came from a file with lines, and were not given in Python."""

    def format_message(self, location: Location, message: str) -> str:
        """Return `message` with the key before it, and the flag or the file and line that set the key.

        A key that is missing gets the line of the nearest key above it.
        """
        key = ".".join(map(str, location))
        if key:
            message = f"{key}: {message}"
        innermost_first = [location[:length] for length in range(len(location), 0, -1)]
        for enclosing in innermost_first:
            if enclosing in self.flags:
                return f"{self.flags[enclosing]}: {message}"
        for enclosing in innermost_first:
            if enclosing in self.lines:
                return f"{self.source}:{self.lines[enclosing]}: {message}"
        return f"{self.source}:1: {message}" if self.has_lines else f"{self.source}: {message}"


def read_document(path: Path) -> Document:
    """Read a YAML or JSON file. Raises `InputError` if it cannot be opened, is too large or is not valid YAML."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a sweep file; `sweep init` writes one.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a sweep file may be at most 1 MiB. Is this the right file?")
    return parse_document(content, str(path))


def parse_document(content: bytes | str, source: str) -> Document:
    """Parse YAML. Raises `InputError`, with `source`, the line and the fix, if it is not valid."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _WandbConstructor
    yaml.Resolver = _WandbResolver
    document = Document(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            root = yaml.compose(content)
            if root is not None:
                _NodeVisitor(document).visit(root, ())
                document.values = yaml.constructor.construct_document(root)
    except ReaderError as error:
        raise InputError(_explain_reader_error(error, content, yaml.reader.encoding, source)) from None
    except MarkedYAMLError as error:
        refuse_no_break_spaces(error.problem_mark.buffer, source)  # They are invisible, and the likely cause.
        raise InputError(explain_syntax_error(error, source)) from None
    except RecursionError:
        raise InputError(f"{source}:1: values may be nested at most {MAX_DEPTH} deep.") from None
    except (YAMLError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{source}:1: not a YAML text file ({str(error).splitlines()[0]}).") from None
    return document


def unquoted_value(text: str) -> Any:
    """Return what a scalar means if it has no quotes."""
    if _UNQUOTED_TYPE.fullmatch(text) is None or text == "<<":
        return text
    return parse_document(text, "a value").values


class _WandbResolver(VersionedResolver):
    """Gives an unquoted value the type that W&B gives it."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_unquoted_scalar = kind is ScalarNode and implicit[0]
        if not is_unquoted_scalar:
            return super().resolve(kind, value, implicit)
        match = _UNQUOTED_TYPE.fullmatch(value)
        type_name = match.lastgroup if match else "str"
        return Tag(suffix=f"{TAG_PREFIX}{type_name}")


class _WandbConstructor(SafeConstructor):
    """Builds integers as YAML 1.1 does, and leaves dates as text."""

    resolver = VersionedResolver(version=(1, 1))
    """The resolver that tells the constructor its version of YAML. In 1.1, `010` is octal and `1:30` is in base 60."""

    def construct_text(self, node: ScalarNode) -> str:
        """Return the text with its surrogate pairs joined, because JSON writes an emoji as two escapes."""
        text = str(self.construct_scalar(node))
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def construct_float(self, node: ScalarNode) -> float:
        """Return the number, marked if it has an exponent."""
        number = float(self.construct_yaml_float(node))
        return ExponentNumber(number) if "e" in node.value.lower() else number


_WandbConstructor.add_constructor(f"{TAG_PREFIX}float", _WandbConstructor.construct_float)
_WandbConstructor.add_constructor(f"{TAG_PREFIX}str", _WandbConstructor.construct_text)
_WandbConstructor.add_constructor(f"{TAG_PREFIX}timestamp", _WandbConstructor.construct_text)


class _NodeVisitor:
    """Checks the parsed nodes, and records their lines in a document.

    It runs before any value is built, so that aliases which expand without bound are refused in time.
    """

    def __init__(self, document: Document) -> None:
        self._document = document
        self._node_count = 0

    def visit(self, node: Node, location: Location) -> None:
        """Check and record `node` and everything below it."""
        self._node_count += 1
        if self._node_count > MAX_NODES or len(location) > MAX_DEPTH:
            raise InputError(
                f"{self._document.source}:{_line_of(node)}: with its aliases expanded, a sweep file may hold at most "
                f"{MAX_NODES} values, nested at most {MAX_DEPTH} deep."
            )
        if node.anchor and location:
            self._document.anchor_keys.add(str(location[0]))
        self._check_unquoted_text(node)

        if isinstance(node, MappingNode):
            self._normalise_keys(node, location)
            for key, value in node.value:
                self._check_unquoted_text(key)
                name = key.value if isinstance(key.value, str) else "?"
                self._document.lines[(*location, name)] = _line_of(key)
                self.visit(value, (*location, name))
        elif isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self._document.lines[(*location, index)] = _line_of(item)
                self.visit(item, (*location, index))

    def _check_unquoted_text(self, node: Node) -> None:
        """Refuse an unquoted key or value that has taken in a no-break space which was meant as a space."""
        if isinstance(node, ScalarNode) and node.style is None and "\xa0" in node.value:
            as_written = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer]
            refuse_no_break_spaces(as_written, self._document.source, first_line=_line_of(node))

    def _normalise_keys(self, mapping: MappingNode, location: Location) -> None:
        """Make every key text, even `on` or `1`, and keep the last of two equal keys, as W&B does."""
        entries: dict[object, tuple[Node, Node]] = {}
        for key, value in mapping.value:
            if not isinstance(key, ScalarNode) or key.value == "<<":
                entries[id(key)] = (key, value)
                continue
            key.tag = f"{TAG_PREFIX}str"
            if key.value in entries:
                earlier_key, _ = entries[key.value]
                self._document.duplicate_lines[(*location, key.value)] = _line_of(earlier_key)
            entries[key.value] = (key, value)
        mapping.value = list(entries.values())


def _line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def refuse_no_break_spaces(text: str, source: str, first_line: int = 1) -> None:
    """Raise `InputError` if `text` has a no-break space where YAML needs a space.

    Text that is pasted from a web page often has them. YAML takes one for a letter, so an indented key would silently
    move to the top level.
    """
    match = _MISPLACED_NO_BREAK_SPACE.search(text)
    if match:
        line = first_line + text.count("\n", 0, match.start())
        raise InputError(
            f"{source}:{line}: this line has a no-break space (U+00A0), which YAML does not take for a space. "
            "Replace each one in the file with an ordinary space."
        )


def _explain_reader_error(error: ReaderError, content: bytes | str, encoding: str, source: str) -> str:
    """Return the message for bytes that ruamel.yaml cannot decode, or a character that YAML does not allow."""
    is_decoded = error.encoding == "unicode"  # If so, the error's position counts characters, and otherwise bytes.
    if isinstance(content, bytes):
        decodable = content if is_decoded else content[: error.position]
        content = decodable.decode(encoding, "replace")
    line = content.count("\n", 0, error.position) + 1
    if is_decoded and error.character != 0:  # NUL comes from UTF-32, or from UTF-16 without a byte-order mark.
        return f"{source}:{line}: this line has the control character U+{error.character:04X}. Remove it."
    return f"{source}:{line}: this line is not UTF-8 text. Save the file as UTF-8."


def explain_syntax_error(error: MarkedYAMLError, source: str) -> str:
    """Return the message for invalid YAML. An unclosed bracket or quote is reported on the line where it opens."""
    problem = str(error.problem)
    context = error.context or ""
    is_unclosed = error.context_mark and re.search("flow|quoted|simple key", context)
    mark = error.context_mark if is_unclosed else error.problem_mark
    if "'\\t'" in problem:
        message = "YAML does not allow tabs here. Use spaces."
    elif "'{'" in problem and "flow" in context:
        message = 'inside {...} or [...], a value that holds braces needs quotes, as in ["${args}"].'
    else:
        message = f"not valid YAML ({problem}). Check the indentation, colons, brackets and quotes from this line on."
    return f"{source}:{mark.line + 1}: {message}"
