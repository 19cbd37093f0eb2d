"""This machine's state folder, and the environment variables that configure the commands.

Keeping tokens, passwords and keys out of text that is shown, stored or sent.
"""

import ipaddress
import netrc
import os
import re
import secrets
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import platformdirs
from pydantic import BaseModel, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from isosweep.errors import InputError

Role = Literal["operator", "agent"]

TOKENS = ("SWEEP_TOKEN", "SWEEP_AGENT_TOKEN", "SWEEP_OPERATOR_TOKEN")
SECRETS = (*TOKENS, "SWEEP_DB")
"""Variables that neither trials nor a cluster inherit."""
_SILENT_SECONDS = 30
"""A running controller renews the date of its address every few seconds. After this long without, it has gone."""
_VARIABLES = (*TOKENS, "WANDB_API_KEY", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/@]{1,200}(?=@)")
_SHORTEST = 6
"""Hiding anything shorter would garble ordinary words."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Address(BaseModel):
    """Where this machine's latest controller listened, and on which database. It may have exited since."""

    url: str
    public_url: str | None = None
    certificate: Path | None = None
    database: str
    """With its password, so the file is readable by the owner only."""
    instance: str
    home: Path | None = None
    """The state folder that this was written in. Version 0.1.0 wrote none of the fields from here on."""
    host: str | None = None
    pid: int | None = None
    """None once it has stopped."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SWEEP_", env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: platformdirs.user_state_path("isosweep"))
    url: str | None = None
    token: str | None = None
    agent_token: str | None = Field(default=None, min_length=16)
    operator_token: str | None = Field(default=None, min_length=16)
    """These two are for a controller to accept, instead of those that it would generate."""
    db: str | None = None
    ca: Path | None = None
    lease_seconds: float = Field(default=30, gt=0)

    @classmethod
    def load(cls) -> "Settings":
        try:
            settings = cls()
            settings.home = settings.home.expanduser().absolute()
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"SWEEP_{str(problem['loc'][0]).upper()}: {problem['msg']}.") from None
        except OSError as error:
            raise InputError(f"Cannot use {error.filename}: {error.strerror}. Set SWEEP_HOME to a folder.") from None
        if settings.agent_token is not None and settings.agent_token == settings.operator_token:
            raise InputError("SWEEP_AGENT_TOKEN and SWEEP_OPERATOR_TOKEN are the same. Generate one for each.")
        return settings

    @property
    def default_database(self) -> str:
        return self.db or str(self.home / "sweeps.db")

    def folder(self, name: str) -> Path:
        """Return a folder to write in, which is made if need be."""
        self.require_writable()
        (self.home / name).mkdir(exist_ok=True)
        _require_writable(self.home / name)
        return self.home / name

    def require_writable(self) -> None:
        """Raise `InputError` if the state folder is read-only. Commands that only read results do not need this."""
        _require_writable(self.home)

    def stored_token(self, role: Role) -> str:
        """Generated on first use. Of two processes that race to make it, both end up with the winner's."""
        if given := self.agent_token if role == "agent" else self.operator_token:
            return given.strip()
        path = self.home / f"{role}.token"
        if not path.exists():
            draft = self._private_file(secrets.token_hex(24))
            with suppress(FileExistsError):
                os.link(draft, path)
            draft.unlink()
        return path.read_text().strip()

    def address(self) -> Address | None:
        """Return where this folder's latest controller listened. A copy of the folder has had no controller yet."""
        return None if self.copied_from() else self.recorded_address()

    def recorded_address(self) -> Address | None:
        try:
            return Address.model_validate_json(self._address_file.read_bytes())
        except (OSError, ValidationError):
            return None

    def copied_from(self) -> Path | None:
        """Return the folder that this one was copied or moved from, unless a controller has run here since."""
        if (address := self.recorded_address()) is None:
            return None
        origin = address.home or self._origin_by_database(address.database)
        return None if origin is None or (os.access(origin, os.F_OK) and origin.samefile(self.home)) else origin

    def running_address(self) -> Address | None:
        """Return the address if its controller shows signs of life, on this machine or one that shares the folder."""
        address = self.address()
        if address is None or address.pid is None or time.time() - self._address_file.stat().st_mtime > _SILENT_SECONDS:
            return None
        return address if address.host != socket.gethostname() or _is_alive(address.pid) else None

    def publish(self, address: Address) -> None:
        self._private_file(address.model_dump_json()).replace(self._address_file)

    def renew_address(self) -> None:
        with suppress(OSError):
            os.utime(self._address_file)

    def withdraw(self, address: Address) -> None:
        """Record that the controller at that address has stopped."""
        if self.address() == address:
            with suppress(OSError, InputError):
                self.publish(address.model_copy(update={"pid": None}))

    @property
    def _address_file(self) -> Path:
        return self.home / "controller.json"

    def _origin_by_database(self, database: str) -> Path | None:
        """Version 0.1.0 did not record its state folder, but by default its database was in it."""
        from sqlalchemy import make_url  # slow to import, and only this needs it

        if not database.startswith("sqlite:"):
            return None
        file = Path(make_url(database).database or "")
        was_state_folder = os.access(file.with_name(self._address_file.name), os.F_OK) or not os.access(file, os.F_OK)
        return file.parent if was_state_folder and (self.home / file.name).is_file() else None

    def _private_file(self, text: str) -> Path:
        self.require_writable()
        with tempfile.NamedTemporaryFile("w", dir=self.home, delete=False) as file:  # readable by the owner only
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        return Path(file.name)


def _require_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write in {folder}: it is read-only. Set SWEEP_HOME to a folder that you can write in."
        )


def _is_alive(pid: int) -> bool:
    import psutil  # slow to import, and rarely needed

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def redacted(text: str) -> str:
    for secret in _known():
        text = text.replace(secret, "***")
    return _URL_PASSWORD.sub(r"\1***", text)


def _known() -> list[str]:
    found = [os.environ.get(name, "") for name in _VARIABLES]
    with suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser())
        found += [entry[2] for entry in logins.hosts.values()]
    with suppress(OSError):
        found += [path.read_text() for path in Settings.load().home.glob("*.token")]
    return [secret.strip() for secret in found if secret and len(secret.strip()) >= _SHORTEST]
