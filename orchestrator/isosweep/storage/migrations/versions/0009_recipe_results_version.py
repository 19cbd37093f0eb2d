"""Replaces the digests of the trainer's files in a HuBERT sweep by the version of that recipe's results."""

import hashlib
import json

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_RELEASES = {
    "ce65fa7ba1b15c52eca931d826bc6c84d231f8ff2cead4bc5ac800d5d9cd2c78",
    "31f86020af4f145db95b3c9c974146f79d18b1deb8c4c911b8120ecf7b63610d",
}
"""The hash of each release's HuBERT digests. A sweep with others ran edited code, and must be launched again."""


def upgrade() -> None:
    sweeps = sa.table("isosweep_sweeps", sa.column("id"), sa.column("code", sa.JSON))
    connection = op.get_bind()
    for sweep_id, code in connection.execute(sa.select(sweeps.c.id, sweeps.c.code)).all():
        built_in = {name: digest for name, digest in (code or {}).items() if name.partition(".")[0] == "isobatch"}
        if hashlib.sha256(json.dumps(built_in, sort_keys=True).encode()).hexdigest() in _RELEASES:
            users_own = {name: digest for name, digest in code.items() if name not in built_in}
            new_code = users_own | {"isobatch.recipes.hubert": "results-1"}
            connection.execute(sa.update(sweeps).where(sweeps.c.id == sweep_id).values(code=new_code))
