"""Runs the migrations for Alembic, on the connection that `isosweep.storage.database` supplies."""

from alembic import context

context.configure(**context.config.attributes, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
