"""The one table of all categories."""

from sqlalchemy import CheckConstraint, Index
from sqlalchemy.orm import Mapped

from persistence.core.rows import Rows
from persistence.core.tables import Base, clear, sealed
from persistence.dialects.ddl import only


class VaultRow(Base):
    __tablename__ = "gw_vault"
    __table_args__ = (
        CheckConstraint("version > 0", name="version"),
        Index("ix_gw_vault_order", "category", "seq"),
        Index("ix_gw_vault_expires_at", "category", "expires_at", **only("expires_at IS NOT NULL")),
    )

    # The category and the record's id. As one column, no lookup can take another index for as good.
    path: Mapped[str] = clear(primary_key=True)
    category: Mapped[str] = clear()
    # Rises with each write to the category.
    seq: Mapped[int]
    version: Mapped[int]
    expires_at: Mapped[int | None]
    value: Mapped[bytes] = sealed("path")


VAULT = Rows(VaultRow, "vault record")


def prefix(category: str) -> str:
    """What the paths of a category start with. The encoded id follows."""
    return f"{len(category)}:{category} "
