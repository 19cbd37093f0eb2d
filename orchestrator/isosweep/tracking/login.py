"""Whether W&B can be used online, found without importing it and so without a prompt."""

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit


def why_offline() -> str | None:
    """Why nothing will be sent to W&B; None if it will."""
    mode = _setting("mode")
    if mode in ("offline", "dryrun", "disabled"):
        return f"its mode is set to {mode}"
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return None
    with suppress(OSError, netrc.NetrcParseError):
        hosts = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser()).hosts
        server = urlsplit(base_url())
        if server.netloc in hosts or server.hostname in hosts:
            return None
    return "there is no login (run `wandb login` for the dashboard)"


def is_disabled() -> bool:
    return _setting("mode") == "disabled"


def base_url() -> str:
    return _setting("base_url") or "https://api.wandb.ai"


def forget_other_runs() -> None:
    """Each of these would make the client ignore our ids, or share another's process."""
    for name in ("SWEEP_ID", "SWEEP_PARAM_PATH", "SERVICE", "RUN_ID", "RESUME"):
        os.environ.pop(f"WANDB_{name}", None)


def _setting(name: str) -> str | None:
    """From the environment, or the files that `wandb login --host` and `wandb offline` write."""
    files = configparser.ConfigParser(interpolation=None)
    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    with suppress(configparser.Error, UnicodeError):
        files.read([folder / "settings", Path("wandb/settings")])
    return os.environ.get(f"WANDB_{name.upper()}") or files.get("default", name, fallback=None)
