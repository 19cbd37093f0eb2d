"""Lists the secrets that this process has, so that they can be kept out of logs and out of what agents are sent."""

import configparser
import netrc
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

TOKEN_VARIABLES = ("SWEEP_TOKEN", "SWEEP_AGENT_TOKEN", "SWEEP_OPERATOR_TOKEN")
_SURE_VARIABLES = (*TOKEN_VARIABLES, "WANDB_API_KEY", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

_PASSWORD_NAME = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|CREDENTIAL)S?\d*(_|$)|_(PASS|PWD?)\d*$")
_KEY_NAME = re.compile(r"(KEY|TOKEN)S?\d*(_|$)|_(AUTH|PAT)$")
_CREDENTIAL_NAME = re.compile(r"(ACCESS|API|AUTH|ENCRYPTION|LICEN[CS]E|MASTER|PRIVATE)_?(KEY|TOKEN)|_(AUTH|PAT)$")
"""The names in which a key cannot be one to look something up by, nor a token a piece of text."""
_SETTING_NAME = re.compile(r"_(DIR|ENDPOINT|FILE|HOST|LENGTH|MODEL?|NAME|PATH|TYPE|UR[IL]|USER|USERNAME)$")
"""The names of variables that say something about a secret, as SSH_KEY_PATH does, and do not hold it."""
_OTHER_KEY_NAME = re.compile(
    r"(^|_)(CACHE|COMMIT|GPG|METRIC|MONITOR|OBJECT|PARTITION|PUBLIC|SORT)_KEYS?$"
    r"|(^|_)(BOS|CLS|EOS|MASK|MAX|NUM|PAD|SEP|SPECIAL|UNK)_TOKENS?$"
)
"""The names in which a key is one to look something up by, or a token is a piece of text."""

_PLACEHOLDER = re.compile(r"(?i)true|false|none|null|password|<.*>|\[\w+\]|\$\{?\w+\}?|your[-_ ].*")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{1,11}|[A-Z]{1,12}|[-+.\d]{1,12}|.{1,5}")
_CALLS_ITSELF_A_SECRET = re.compile(r"(?i)secret|passw|(key|token)[-_]?\d{3}")
_TEXT_TOKEN = re.compile(r"[A-Za-z_]{1,20}")
_NO_WORD = re.compile(r"(?i)[^a-z\d]|[^aeiouy\d]{6}|\d{9}|^(?=.*\d)(?=.*[a-f])[a-f\d]{8,}$")
"""A symbol, six consonants in a row, a long number or a hexadecimal one."""
_LONGEST_ABBREVIATION = 10
_WORD_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_PASSWORD_IN_URL = re.compile(r"://[^\s/:@]*:([^\s/@]+)@|(?i:[?&; ](?:ssl)?password)=([^\s&;\"]+)")


@dataclass(frozen=True)
class Secret:
    """Holds a secret, and words that name it to the user, such as "the value of HF_TOKEN"."""

    name: str
    value: str = field(repr=False)
    is_sure: bool = True
    """False if only the name of its variable suggests that it is a secret."""

    @property
    def is_distinctive(self) -> bool:
        """Whether the value would not turn up in a text by chance, as a short word or number would."""
        return _WORD_OR_NUMBER.fullmatch(self.value) is None


def find_secrets(state_dir: Path) -> list[Secret]:
    """Return the secrets in this process's variables, in the state folder, and in the user's logins."""
    found = [*secrets_in_variables(os.environ), *_in_state_dir(state_dir), *_in_netrc(), *_in_logins()]
    return [secret for secret in found if secret.value]


def secrets_in_variables(variables: Mapping[str, str], place: str = "") -> Iterator[Secret]:
    """Yield the values of the variables that are named like secrets, and the passwords in any variable's URLs."""
    for name, text in variables.items():
        value = text.strip()
        is_sure = name in _SURE_VARIABLES
        if (is_sure or _holds_secret(name, value)) and not _PLACEHOLDER.fullmatch(value):
            yield Secret(f"the value of {name}{place}", value, is_sure)
        yield from passwords_in_urls(value, f"the password in {name}{place}")


def passwords_in_urls(text: str, name: str) -> Iterator[Secret]:
    """Yield the password of each URL in the text, both as it is written there and decoded."""
    for match in _PASSWORD_IN_URL.finditer(text):
        written = match[1] or match[2]
        if not _PLACEHOLDER.fullmatch(written):
            yield from (Secret(name, value, is_sure=False) for value in dict.fromkeys([written, unquote(written)]))


def is_made_of_words(value: str) -> bool:
    """Return whether the value reads like a name, such as `imagenet-1k` or `Wav2Vec2Model`, and not like a key."""
    return all(_is_word(word) for word in re.split(r"[-_/.,: ]", value))


def _is_word(word: str) -> bool:
    """Tell a word from random text, which has few vowels and keeps changing between letters, capitals and digits."""
    letters = [letter for letter in word.lower() if letter.isalpha()]
    has_few_vowels = sum(letter in "aeiouy" for letter in letters) < len(letters) / 4
    if _NO_WORD.search(word) or (has_few_vowels and len(word) > _LONGEST_ABBREVIATION):
        return False
    most_pieces = 3.5 + len(word) / 6  # This allows the four of `32x8d` and the five of `ConvNeXtV2`.
    return len(_WORD_PIECE.findall(word)) <= most_pieces


def _holds_secret(name: str, value: str) -> bool:
    name = re.sub(r"\W", "_", name.upper())
    if _SETTING_NAME.search(name):
        return False
    if _PASSWORD_NAME.search(name):
        return not _is_path(value)
    if not _KEY_NAME.search(name) or _OTHER_KEY_NAME.search(name):
        return False
    return not _WORD_OR_NUMBER.fullmatch(value) and not _is_ordinary_setting(name, value) and not _is_path(value)


def _is_ordinary_setting(name: str, value: str) -> bool:
    """Return whether a variable with KEY or TOKEN in its name is a setting, as in `MODEL_KEY=resnet50`."""
    if _CREDENTIAL_NAME.search(name) or _CALLS_ITSELF_A_SECRET.search(value):
        return False
    if re.search(r"TOKEN_?\d*$", name) and not _TEXT_TOKEN.fullmatch(value):  # Most such names are credentials'.
        return False
    return is_made_of_words(value)


def _is_path(value: str) -> bool:
    """Return whether the value names a file. A key can begin with a slash too, but not with a folder that exists."""
    if not value.isprintable():
        return False
    top_folder = re.match(r"/[^/]+/", value)
    return value.startswith(("~/", "./", "../")) or os.access(top_folder[0] if top_folder else value, os.F_OK)


def _in_state_dir(state_dir: Path) -> Iterator[Secret]:
    yield Secret("the agents' token", _read(state_dir / "agent.token"))
    yield Secret("the operator's token", _read(state_dir / "operator.token"))
    yield from passwords_in_urls(_read(state_dir / "controller.json"), "the database's password")


def _in_netrc() -> Iterator[Secret]:
    """Yield the passwords in the user's .netrc, which is where `wandb login` keeps its key."""
    with suppress(OSError, RuntimeError, UnicodeError, netrc.NetrcParseError):
        file = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
        for host, (login, _account, password) in netrc.netrc(file).hosts.items():
            if login != "anonymous":  # Its password is by custom an email address.
                yield Secret(f"your login for {host}", password)


def _in_logins() -> Iterator[Secret]:
    """Yield the keys in W&B's settings files and identity token file, and in Hugging Face's token file."""
    wandb_dir = os.environ.get("WANDB_DIR") or "."
    for folder in (os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", f"{wandb_dir}/wandb"):
        settings = configparser.ConfigParser(interpolation=None)
        with suppress(configparser.Error):
            settings.read_string(_read(Path(folder, "settings")))
            yield Secret("your W&B key", settings.get("default", "api_key"))
    if identity_file := os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        yield Secret("your W&B identity token", _read(Path(identity_file)))
    hub_dir = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    yield Secret("your Hugging Face token", _read(Path(os.environ.get("HF_TOKEN_PATH") or Path(hub_dir, "token"))))


def _read(file: Path) -> str:
    """Return a file's text, or nothing if it cannot be read."""
    with suppress(OSError, RuntimeError):  # The second means that the user has no home folder.
        return file.expanduser().read_text(encoding="utf-8-sig", errors="replace").strip()
    return ""
