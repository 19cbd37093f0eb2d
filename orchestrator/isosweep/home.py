"""This machine's state folder, and the environment variables that configure the commands."""

import ipaddress
import os
import secrets
import tempfile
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


class Home(BaseSettings):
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
    def load(cls) -> "Home":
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
        (self.home / name).mkdir(exist_ok=True)
        return self.home / name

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
        try:
            return Address.model_validate_json((self.home / "controller.json").read_bytes())
        except (OSError, ValidationError):
            return None

    def publish(self, address: Address) -> None:
        self._private_file(address.model_dump_json()).replace(self.home / "controller.json")

    def _private_file(self, text: str) -> Path:
        with tempfile.NamedTemporaryFile("w", dir=self.home, delete=False) as file:  # readable by the owner only
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        return Path(file.name)
