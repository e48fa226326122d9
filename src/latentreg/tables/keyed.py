"""Results by group, with the groups' values in front."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from latentreg.tables.groups import Key


def beside_keys(by: Sequence[str], keys: Sequence[Key], frame: pd.DataFrame) -> pd.DataFrame:
    """The frame after the grouping columns, given each row's key. A name that the frame has too gains `_group`."""
    if not by:
        return frame
    names = [f"{name}_group" if name in frame else name for name in by]
    return pd.concat([pd.DataFrame(list(keys), columns=names), frame], axis=1)


def shown(key: Key) -> Any:
    """A key as the user writes it: a value, or a tuple of several."""
    return key if len(key) > 1 else key[0]
