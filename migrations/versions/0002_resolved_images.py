"""What registries have said about images, so that workers on a cluster need not ask again."""

from alembic import op

revision = "0002"
down_revision = "0001"
usable_from = "0001"


def upgrade() -> None:
    op.execute(
        """CREATE TABLE resolved_images (
            reference text, architecture text, image json NOT NULL, PRIMARY KEY (reference, architecture))"""
    )
    op.execute(
        """CREATE TABLE job_images (
            job_id uuid REFERENCES jobs ON DELETE CASCADE, name text, digest text NOT NULL,
            PRIMARY KEY (job_id, name))"""
    )
