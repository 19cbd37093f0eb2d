"""Rewrites a text so that a value stands beside the name that says what it is for, as the scanner's rules need."""

import re

from isosweep.known_secrets import is_made_of_words

_CONSTANT = re.compile(
    rb"""(?mx)
    \n [ \t]*+ (?:export[ ])? (?P<name>[\w.]++) (?::[ ]?str)? [ ]* = [ ]* (?:\(\s*)?
    ["']? (?P<value>[\w+/-]{20,}) ["']? [ \t]* (?P<comment>\#.*)? \r?$
    """
)
_USE = re.compile(rb"(?P<before>[=(,:]\s{0,40}|[ ]or[ ]|\$?\{|\$)(?P<name>[\w.]+)(?![\w.]|[ ]*[=:])")
"""A variable where Python or the shell reads it."""
_PLAIN_KEY = re.compile(rb"""(?i)["']?key["']?[ ]*:""")
_INDENTED_KEY = re.compile(rb"""\n[ ]++["']?(?i:key)["']?[ ]*:""")
_BLOCK_NAME = re.compile(rb"""(?:-[ ])?["']?([\w.-]+)["']?:""")


def with_constants_in_place(text: bytes, ignore_comment: bytes) -> bytes:
    """Return the text with each key-like constant where it is used: `login(key=KEY)` becomes `login(key="...")`.

    A constant whose line has the comment is left as it is.
    """
    values = {
        match["name"]: match["value"]
        for match in _CONSTANT.finditer(b"\n" + text)
        if ignore_comment not in (match["comment"] or b"") and not is_made_of_words(match["value"].decode())
    }

    def put_value(use: re.Match[bytes]) -> bytes:
        if use["name"] not in values:
            return use[0]
        return b'%b"%b"' % (use["before"].strip(b"${"), values[use["name"]])

    return _USE.sub(put_value, text) if values else text


def with_block_names(text: bytes) -> bytes:
    """Return the text with each YAML entry named `key` called after its own block, such as `wandb_key`."""
    if not _INDENTED_KEY.search(text):
        return text
    lines = []
    outer_lines: list[tuple[int, bytes]] = []  # Each has its indentation, and encloses the next.
    for line in text.split(b"\n"):
        entry = line.lstrip()
        if entry and not entry.startswith(b"#"):
            indentation = len(line) - len(entry)
            while outer_lines and outer_lines[-1][0] >= indentation:
                outer_lines.pop()
            if outer_lines and _PLAIN_KEY.match(entry) and (block := _BLOCK_NAME.match(outer_lines[-1][1])):
                line = block[1] + b"_" + entry.lstrip(b"\"'")
            outer_lines.append((indentation, entry))
        lines.append(line)
    return b"\n".join(lines)
