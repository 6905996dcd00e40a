"""The uploaded code of Python agents."""

from alembic import op

revision = "0003"
down_revision = "0002"
usable_from = "0001"


def upgrade() -> None:
    op.execute(
        """CREATE TABLE agent_code (
            digest text PRIMARY KEY, modules json NOT NULL, requirements json NOT NULL, tar bytea NOT NULL)"""
    )
