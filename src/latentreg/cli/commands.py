"""What each command does. Results go to standard output, and notes to standard error."""

import json as json_module
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import pandas as pd

from latentreg.cli.flags import as_flags
from latentreg.cli.inputs import check_outputs, opened, write_beside_input
from latentreg.declaration import declarations
from latentreg.errors import DataError, EstimationError, check_choice, printable
from latentreg.examples import CPS91
from latentreg.fit import Fit, load
from latentreg.fitting.specify import Request
from latentreg.grouped import GroupedFit, fit_groups
from latentreg.io.export import output_kind
from latentreg.io.opening import open_source
from latentreg.io.wanted import Role, Wanted
from latentreg.run import fit_model
from latentreg.sample.extremes import inspect_column, looks_like_code
from latentreg.tables.table import Table, gather
from latentreg.text import frame_text


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, pd.DataFrame):
        return _strict(value.to_dict("records"))
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_json(content: dict[str, Any]) -> None:
    click.echo(json_module.dumps(_strict(content), indent=1, default=str))


def _require_a_fit(groups: GroupedFit) -> None:
    if not groups.fits:
        raise EstimationError("No group has a fit.")


def _beside_least_squares(fit: Fit) -> str:
    return "\nBeside least squares (ols), which treats censored values as exact:\n" + frame_text(
        fit.compare_ols().reset_index()
    )


def fit(
    command: str,
    file: str,
    formula: str,
    by: list[str] | None,
    compare_ols: bool,
    ratios: bool,
    level: float,
    json: bool,
    report: str | None,
    save: str | None,
    **flags: Any,
) -> None:
    check_outputs([file], report, save)
    if by and (report or save or compare_ols or ratios):
        raise DataError(
            "--report, --save, --ratios and --compare-ols describe one fit, so they cannot be used with --by."
        )
    with opened(file, flags) as data:
        if by:
            groups = fit_groups(command, formula, data, by, flags)
            if json:
                _print_json({"status": groups.status, "parameters": groups.tidy(level)})
            else:
                click.echo(f"{groups}\n\n{frame_text(groups.tidy(level))}")
            _require_a_fit(groups)
            return
        result = fit_model(command, formula, data, flags)
        if json:
            members = ("nobs", "n_left", "n_right", "left_out", "loglik", "aic", "bic", "sigma", "notes")
            beside = {"compare_ols": result.compare_ols().reset_index()} if compare_ols else {}
            if ratios:
                beside["ratios"] = result.ratios(level).reset_index()
            _print_json(
                {
                    "model": command,
                    **{name: getattr(result, name) for name in members},
                    "parameters": result.tidy(level),
                    **beside,
                }
            )
        else:
            click.echo(result.summary(level, notes=False, ratios=ratios))
            if compare_ols:
                click.echo(_beside_least_squares(result))
        write_report = partial(result.report, reword=partial(as_flags, typed=[file, formula]))
        for path, write in ((save, result.save), (report, write_report)):
            if path is not None:
                write(path)
                click.echo(f"Wrote {printable(path)}", err=True)


def example() -> None:
    formula = "earnings ~ educ + age + I(age**2) + black + hispanic"
    click.echo("Weekly earnings in the May 1991 Current Population Survey (Wooldridge's cps91), top-coded at $1,923.\n")
    click.echo(f'$ latentreg tobit cps91.csv "{formula}" --right 1923 --compare-ols\n')
    result = fit_model("tobit", formula, CPS91, {"right": 1923})
    click.echo(f"{result}\n{_beside_least_squares(result)}")


def inspect(file: str, column: str, by: list[str] | None, json: bool, **flags: Any) -> None:
    with opened(file, flags) as data:
        names = (column, *(by or ()))
        source = open_source(data, Wanted(dict.fromkeys(by or (), Role.LABEL) | {column: Role.NUMBER}))
        source.require(names)
        table, codes = inspect_column(source if isinstance(source, Table) else gather(source, names), column, by or ())
    if json:
        _print_json(
            {"groups": table, "missing_codes": [{"value": value, "rows": rows} for value, rows in codes.items()]}
        )
        return
    lines = [
        f"{value:.12g} ({rows:,} rows) looks like a code for missing, and is set aside here. If it is one, fit with "
        f"--missing {value:.12g}."
        for value, rows in codes.items()
    ]
    for side in ("left", "right"):
        limits = table[side].dropna().unique()
        if len(limits) == 1:
            doubt = ". If that value means missing instead, use --missing." if looks_like_code(limits[0]) else ""
            lines.append(f"Proposed limit: --{side} {limits[0]:.15g}{doubt}")
        elif len(limits):
            lines.append(
                f"The {side} limit differs by group. Put each row's limit in a column, and pass --{side} COLUMN."
            )
    if "marked" in table:
        lines.append("Cells with marks such as <0.5 are censored at their own number, and need no option.")
    elif table[["left", "right"]].isna().all(axis=None):
        lines.append("No pile at either extreme, so no limit is proposed.")
    shown = table.map(
        lambda value: ("" if math.isnan(value) else f"{value:.12g}") if isinstance(value, float) else value
    )
    click.echo("\n".join([frame_text(shown, left=len(by or ())), "", *lines]))


def _saved(path: str) -> bool:
    return path.lower().endswith(".json")


@contextmanager
def _model_and_data(
    first: str, second: str, model: str | None, flags: dict[str, Any]
) -> Iterator[tuple[Request, Fit | None, Any]]:
    """FILE FORMULA with a model's flags, or MODEL.json FILE: the request, any saved fit, and the data."""
    with opened(second if _saved(first) else first, flags) as data:
        options = {name: value for name, value in flags.items() if value is not None}
        if not _saved(first):
            command = (model or "tobit").replace("-", "_")
            check_choice("model", command, declarations())
            yield Request(command, second, options), None, data
        elif model or options:
            raise DataError(
                f"--{next(iter(options), 'model').replace('_', '-')} cannot change a saved model. Fit from FILE "
                "FORMULA instead."
            )
        else:
            saved = load(first)
            yield saved.request, saved, data


def _fit(request: Request, data: Any, also: list[str] | None = None) -> Fit:
    return fit_model(request.command, request.formula, data, request.options, also or ())


def predict(
    model: str,
    file: str,
    kind: str | None,
    interval: bool,
    new_value: bool,
    level: float,
    output: str | None,
    name: str | None,
    **flags: Any,
) -> None:
    check_outputs([model, file], output)
    saved, kind = load(model), kind or "latent"
    name = name or "prediction"
    with opened(file, flags) as data:
        if interval or new_value:
            new = saved.predict_interval(data, kind, level=level, new_value=new_value, **flags)
            new.columns = [name, *(f"{name}_{column}" for column in new.columns[1:])]
        else:
            new = saved.predict(data, kind, **flags).to_frame(name)
        write_beside_input(data, saved.request.wanted_columns(), new, output)


def _at(specs: tuple[str, ...], wanted: Wanted) -> Any:
    def value(name: str, text: str) -> Any:
        try:
            number = json_module.loads(text)
        except ValueError:
            return text
        is_label = Role.NUMBER not in wanted.roles.get(name, Role.NUMBER)
        return text if is_label and isinstance(number, float) and str(number) != text else number  # 1.10 is not 1.1

    if specs in ((), ("means",)):
        return "means" if specs else None
    if not all("=" in spec for spec in specs):
        raise DataError('--at takes "means", or values as in --at age=30,50.')
    return {
        name: [value(name, text) for text in values.split(",")]
        for name, values in (spec.split("=", 1) for spec in specs)
    }


def margins(
    first: str,
    second: str,
    model: str | None,
    kind: str | None,
    at: tuple[str, ...],
    by: list[str] | None,
    json: bool,
    **flags: Any,
) -> None:
    limits = ("left", "right") if _saved(first) else ()
    options = {name: flags.pop(name) for name in ("q", "value", "variables", "slope", "level", *limits)}
    with _model_and_data(first, second, model, flags) as (request, saved, data):
        result = saved or _fit(request, data, by)
        kind = kind or result._fitted.default_kind_with(options.get("left"), options.get("right"))
        table = result.margins(
            kind, at=_at(at, Wanted.of(request.wanted_columns())), by=by, data=saved and data, **options
        )
    if json:
        _print_json({"kind": kind, "margins": table})
    else:
        click.echo(f"Marginal effects on {printable(result.outcome)} ({kind})\n{frame_text(table)}")


def diagnose(first: str, second: str, model: str | None, json: bool, **flags: Any) -> None:
    with _model_and_data(first, second, model, flags) as (request, _, data):
        diagnosis = _fit(request, data).diagnose()  # score tests hold only at these rows' own maximum
    if json:
        _print_json(
            {
                "trusted": diagnosis.trusted,
                "verdict": diagnosis.verdict,
                "advice": diagnosis.advice,
                "tests": diagnosis.tidy(),
            }
        )
    else:
        click.echo(as_flags(str(diagnosis)))


def impute(
    first: str,
    second: str,
    model: str | None,
    output: str | None,
    name: str | None,
    by: list[str] | None,
    mean: bool,
    **flags: Any,
) -> None:
    check_outputs([first, second] if _saved(first) else [first], output)
    if output is not None:
        output_kind(Path(output))
    seed, method = flags.pop("seed"), "mean" if mean else "draw"
    with _model_and_data(first, second, model, flags) as (request, saved, data):
        if by and saved:
            raise DataError("A saved model is one fit. For --by, give FILE FORMULA.")
        if by:
            groups = fit_groups(request.command, request.formula, data, by, request.options)
            _require_a_fit(groups)
            new = groups.impute(seed, method=method, flag=True)
        else:
            new = (saved or _fit(request, data)).impute(seed, method=method, data=saved and data, flag=True)
        stem = "_".join("".join(c if c.isalnum() else " " for c in new.columns[0]).split())
        new.columns = [name or f"{stem}_imputed", f"{name}_is_imputed" if name else "is_imputed"]
        write_beside_input(data, request.wanted_columns(by or ()), new, output)
    if isinstance(new, pd.DataFrame):
        click.echo(
            f"Imputed {new.iloc[:, 1].sum():,} of {len(new):,} rows, in column {printable(new.columns[0])}.", err=True
        )
