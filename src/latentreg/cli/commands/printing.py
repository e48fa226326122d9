"""Results as JSON."""

import json as json_module
import math
from typing import Any

import click
import pandas as pd


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, pd.DataFrame):
        return _strict(value.to_dict("records"))
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(content: dict[str, Any]) -> None:
    click.echo(json_module.dumps(_strict(content), indent=1, default=str))
