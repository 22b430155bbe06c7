"""Row operations on a dataclass of arrays."""

from collections.abc import Sequence
from typing import Self

import numpy as np


class Table:
    """Base of a dataclass whose fields are arrays or tables with the same number of rows."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Join at least one table."""
        columns = {name: [getattr(table, name) for table in tables] for name in vars(tables[0])}
        return cls(
            **{
                name: parts[0].concatenate(parts) if isinstance(parts[0], Table) else np.concatenate(parts)
                for name, parts in columns.items()
            }
        )
