"""Reads the SWEEP_* variables and this machine's state folder, and keeps the secrets in them out of any text."""

import ipaddress
import os
import re
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from isosweep.errors import InputError
from isosweep.files import atomic_write
from isosweep.known_secrets import TOKEN_VARIABLES, find_secrets
from isosweep.state_dir import find_state_dir

Role = Literal["operator", "agent"]
"""Who calls a controller: a command such as `sweep launch`, or an agent. Each has a token of its own."""

SECRETS = (*TOKEN_VARIABLES, "SWEEP_DB")
"""The variables that neither trials nor a cluster inherit."""
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/@]{1,200}(?=@)")
_MIN_SECRET_LENGTH = 6
"""The length below which a secret is not hidden, since that would garble ordinary words."""

_ADDRESS_FILE = "controller.json"
_STALE_ADDRESS_SECONDS = 30
"""A running controller touches its address file every few seconds. After this long without, it has gone."""
_OWNER_ONLY = 0o600


class Address(BaseModel):
    """Records where a state folder's latest controller listened, and on which database. It may have exited since."""

    url: str
    """The controller's URL for callers on its own machine."""
    public_url: str | None = None
    """The controller's URL for other machines, or None if it listens only on loopback."""
    certificate: Path | None = None
    """The file that `--tls-cert` named."""
    pin: str | None = None
    """The pin of the certificate that the controller made for itself, if it uses that one."""
    database: str
    """The database's URL with its password, which is why only the owner can read the file."""
    instance: str
    """A random id that the controller repeats at /healthz, to tell it from another program on the same port."""
    home: Path | None = None
    """The state folder in which the address was written. A stored address may lack this, `host` and `pid`."""
    host: str | None = None
    pid: int | None = None
    """The controller's process id, or None once it has stopped."""


class Settings(BaseSettings):
    """Holds the SWEEP_* variables, and reads and writes the tokens and the controller's address in the state folder.

    Each field is read from the variable of its name, so `home` is SWEEP_HOME.
    """

    model_config = SettingsConfigDict(env_prefix="SWEEP_", env_ignore_empty=True)

    home: Path = Field(default_factory=find_state_dir)
    """The state folder."""
    url: str | None = None
    """The controller to call, instead of this state folder's."""
    token: str | None = None
    """The token to send to the controller at `url`."""
    agent_token: str | None = Field(default=None, min_length=16)
    """The token for a controller to accept from agents, instead of one that it would generate."""
    operator_token: str | None = Field(default=None, min_length=16)
    """The token for a controller to accept from commands, instead of one that it would generate."""
    db: str | None = None
    """A SQLite file or a database URL, instead of sweeps.db in the state folder."""
    ca: Path | None = None
    """A certificate to trust for the controller at `url`."""
    lease_seconds: float = Field(default=30, gt=0)
    """How long a controller waits for a silent agent before it gives that agent's trial to another."""

    @classmethod
    def load(cls) -> "Settings":
        """Read the variables, and make the state folder if need be. Raises `InputError` if either cannot be done."""
        try:
            settings = cls()
            settings.home = settings.home.expanduser().absolute()
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except ValidationError as error:
            problem = error.errors()[0]
            variable = f"SWEEP_{problem['loc'][0]}".upper()
            raise InputError(f"{variable}: {problem['msg']}.") from None
        except OSError as error:
            raise InputError(f"Cannot use {error.filename}: {error.strerror}. Set SWEEP_HOME to a folder.") from None
        if settings.agent_token is not None and settings.agent_token == settings.operator_token:
            raise InputError("SWEEP_AGENT_TOKEN and SWEEP_OPERATOR_TOKEN are the same. Generate one for each.")
        return settings

    @property
    def default_database(self) -> str:
        """The database of a controller that is started without `--db`."""
        return self.db or str(self.home / "sweeps.db")

    def folder(self, name: str) -> Path:
        """Return a subfolder of the state folder, which is made if need be. Raises `InputError` if it is read-only."""
        self.require_writable()
        subfolder = self.home / name
        subfolder.mkdir(exist_ok=True)
        _require_writable(subfolder)
        return subfolder

    def require_writable(self) -> None:
        """Raise `InputError` if the state folder is read-only. Commands that only read results do not need this."""
        _require_writable(self.home)

    def stored_token(self, role: Role) -> str:
        """Return the token that this state folder's controller accepts for a role.

        Unless its variable is set, it is generated on first use. Two processes that race to do so get the same one.
        """
        from_variable = self.agent_token if role == "agent" else self.operator_token
        if from_variable:
            return from_variable.strip()
        path = self.home / f"{role}.token"
        if not path.exists():
            self.require_writable()
            with atomic_write(path, mode=_OWNER_ONLY, overwrite=False) as file:
                file.write(secrets.token_hex(24).encode())
        return path.read_text().strip()

    def address(self) -> Address | None:
        """Return where this folder's latest controller listened. A copy of the folder has had no controller yet."""
        return None if self.copied_from() else self.recorded_address()

    def recorded_address(self) -> Address | None:
        """Return what the address file holds, even if it came from another folder. None if it cannot be read."""
        try:
            return Address.model_validate_json(self._address_file.read_bytes())
        except (OSError, ValidationError):
            return None

    def running_address(self) -> Address | None:
        """Return the address if its controller shows signs of life, on this machine or one that shares the folder."""
        address = self.address()
        if address is None or address.pid is None:
            return None
        if time.time() - self._address_file.stat().st_mtime > _STALE_ADDRESS_SECONDS:
            return None
        if address.host == socket.gethostname() and not _is_alive(address.pid):
            return None
        return address

    def copied_from(self) -> Path | None:
        """Return the folder that this one was copied or moved from, unless a controller has run here since."""
        address = self.recorded_address()
        if address is None:
            return None
        original_dir = address.home or self._state_dir_from_database(address.database)
        if original_dir is None:
            return None
        is_this_folder = os.access(original_dir, os.F_OK) and original_dir.samefile(self.home)
        return None if is_this_folder else original_dir

    def is_copy_of_existing_folder(self) -> bool:
        """Return whether the state folder is a copy of one that still exists.

        The original then owns the W&B sweeps and the checkpoint URLs, so a change to the copy must leave them alone.
        """
        original_dir = self.copied_from()
        return original_dir is not None and os.access(original_dir, os.F_OK)

    def publish(self, address: Address) -> None:
        """Write a controller's address in the state folder, where commands and agents look for it."""
        self.require_writable()
        with atomic_write(self._address_file, mode=_OWNER_ONLY) as file:
            file.write(address.model_dump_json().encode())

    def renew_address(self) -> None:
        """Touch the address file, to show that its controller is still running."""
        with suppress(OSError):
            os.utime(self._address_file)

    def withdraw(self, address: Address) -> None:
        """Record that the controller at that address has stopped, unless another has written its own since."""
        if self.address() == address:
            with suppress(OSError, InputError):
                self.publish(address.model_copy(update={"pid": None}))

    @property
    def _address_file(self) -> Path:
        return self.home / _ADDRESS_FILE

    def _state_dir_from_database(self, database: str) -> Path | None:
        """Guess the state folder of a stored address that lacks `home`. By default, its database lies there."""
        from sqlalchemy import make_url  # It is slow to import, and only this needs it.

        if not database.startswith("sqlite:"):
            return None
        file = Path(make_url(database).database or "")
        is_beside_an_address = os.access(file.with_name(_ADDRESS_FILE), os.F_OK)
        has_moved = not os.access(file, os.F_OK)
        if (is_beside_an_address or has_moved) and (self.home / file.name).is_file():
            return file.parent
        return None


def is_loopback(host: str) -> bool:
    """Return whether a host's name or IP address can be reached only from this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def redacted(text: str) -> str:
    """Return the text with `***` for each token, password and key, so that it can be shown, stored or sent."""
    for secret in sorted(find_secrets(find_state_dir()), key=lambda secret: len(secret.value), reverse=True):
        if len(secret.value) >= _MIN_SECRET_LENGTH and (secret.is_sure or secret.is_distinctive):
            text = text.replace(secret.value, "***")
    return _PASSWORD_IN_URL.sub(r"\1***", text)


def _require_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write in {folder}: it is read-only. Set SWEEP_HOME to a folder that you can write in."
        )


def _is_alive(pid: int) -> bool:
    import psutil  # It is slow to import, and rarely needed.

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
