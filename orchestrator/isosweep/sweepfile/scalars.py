"""What an unquoted YAML value means to W&B: YAML 1.1, as its client reads it, but `1e-4` is a number."""

import re
from typing import Any

from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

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
