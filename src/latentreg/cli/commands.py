"""What each command does. Results go to standard output, and notes to standard error."""

import json as json_module
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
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
from latentreg.fit import Fit
from latentreg.fitting.specify import Request
from latentreg.grouped import GroupedFit, fit_groups, load
from latentreg.grouped.p_values import ADJUSTMENTS
from latentreg.inference.univariate import outcome, ranks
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


def _write(path: str | None, write: Callable[[str], None]) -> None:
    if path is not None:
        write(path)
        click.echo(f"Wrote {printable(path)}", err=True)


def _beside_least_squares(fit: Fit) -> str:
    return "\nBeside least squares (ols), which treats censored values as exact:\n" + frame_text(
        fit.compare_ols().reset_index()
    )


def fit(
    command: str,
    file: str,
    formula: str,
    by: list[str] | None,
    adjust: str | None,
    compare_ols: bool,
    ratios: bool,
    level: float,
    json: bool,
    report: str | None,
    save: str | None,
    **flags: Any,
) -> None:
    check_outputs([file], report, save)
    if by and (report or compare_ols or ratios):
        raise DataError("--report, --ratios and --compare-ols describe one fit, so they cannot be used with --by.")
    if adjust is not None:
        check_choice("adjust", adjust, ADJUSTMENTS)
        if not by:
            raise DataError("--adjust allows for the number of groups, so it needs --by.")
    with opened(file, flags) as data:
        if by:
            groups = fit_groups(command, formula, data, by, flags)
            table = groups.tidy(level, adjust=adjust)
            if json:
                _print_json({"status": groups.status, "parameters": table})
            else:
                click.echo(f"{groups}\n\n{frame_text(table)}")
            _require_a_fit(groups)
            _write(save, groups.save)
            return
        result = fit_model(command, formula, data, flags)
        if json:
            members = ("nobs", "n_left", "n_right", "left_out", "loglik", "aic", "bic", "sigma", "notes")
            beside = {"compare_ols": result.compare_ols().reset_index()} if compare_ols else {}
            if ratios:
                beside["ratios"] = result.ratios(level).reset_index()
            if result._fitted.model.treatment is not None:
                beside["treatment_effects"] = result.treatment_effects(level=level)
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
        _write(save, result.save)
        _write(report, partial(result.report, reword=partial(as_flags, typed=[file, formula])))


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
    if "cell_means" in table:
        lines.append(
            "The highest values stand far apart from the rest, and look like cell means: the mean of the top-coded "
            "values, stored in their place. The top code lies just above the other values, so check the proposed limit "
            "in the codebook. Fit with --right, and impute or describe with --mean-above recorded."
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
) -> Iterator[tuple[Request, Fit | GroupedFit | None, Any]]:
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


def _fit_groups(request: Request, data: Any, by: list[str]) -> GroupedFit:
    groups = fit_groups(request.command, request.formula, data, by, request.options)
    _require_a_fit(groups)
    return groups


def _columns_of(result: Fit | GroupedFit) -> Collection[str]:
    return result.request.wanted_columns(result.by if isinstance(result, GroupedFit) else ())


def predict(
    model: str,
    file: str,
    kind: str | None,
    interval: bool,
    new_value: bool,
    unseen: str,
    level: float,
    output: str | None,
    name: str | None,
    **flags: Any,
) -> None:
    check_outputs([model, file], output)
    saved, kind = load(model), kind or "latent"
    name = name or "prediction"
    if isinstance(saved, GroupedFit) and (interval or new_value):
        raise DataError("--interval and --new-value need one fit, but this file holds a fit for each group.")
    check_choice("unseen", unseen, ("error", "nan"))
    with opened(file, flags) as data:
        if interval or new_value:
            new = saved.predict_interval(data, kind, level=level, new_value=new_value, unseen=unseen, **flags)
            new.columns = [name, *(f"{name}_{column}" for column in new.columns[1:])]
        else:
            # A group's fit never stops at a level that it has not seen.
            new = saved.predict(data, kind, **flags, **({} if isinstance(saved, GroupedFit) else {"unseen": unseen}))
            new = (
                new.to_frame(name)
                if new.ndim == 1
                else new.rename(columns={at: f"{name}_{at:g}" for at in new.columns})
            )
        write_beside_input(data, _columns_of(saved), new, output)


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
        fits = result._groups if isinstance(result, GroupedFit) else result._fitted
        kind = kind or fits.default_kind_with(options.get("left"), options.get("right"))
        table = result.margins(
            kind, at=_at(at, Wanted.of(request.wanted_columns())), by=by, data=saved and data, **options
        )
    if json:
        _print_json({"kind": kind, "margins": table})
    else:
        click.echo(f"Marginal effects on {printable(result.outcome)} ({kind})\n{frame_text(table)}")


def diagnose(first: str, second: str, model: str | None, json: bool, **flags: Any) -> None:
    with _model_and_data(first, second, model, flags) as (request, saved, data):
        if isinstance(saved, GroupedFit):
            raise DataError("A diagnosis is of one fit, but this file holds a fit for each group. Use --subset.")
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
    imputations: int | None,
    **flags: Any,
) -> None:
    check_outputs([first, second] if _saved(first) else [first], output)
    if output is not None:
        output_kind(Path(output))
    if imputations and mean:
        raise DataError("--mean gives the same values every time, so --imputations has no place beside it.")
    options = {name: flags.pop(name) for name in ("seed", "mean_above", "upper")}
    with _model_and_data(first, second, model, flags) as (request, saved, data):
        if by and saved:
            raise DataError("A saved model keeps the groups that it was fitted with. For --by, give FILE FORMULA.")
        result = saved or (_fit_groups(request, data, by) if by else _fit(request, data))
        new = result.impute(method="mean" if mean else "draw", data=saved and data, flag=True, **options)
        stem = "_".join("".join(c if c.isalnum() else " " for c in new.columns[0]).split())
        column, flag = name or f"{stem}_imputed", f"{name}_is_imputed" if name else "is_imputed"
        new.columns = columns = [column, flag]
        if imputations:
            each = result.imputations(imputations, data=saved and data, **options)
            numbered = {f"{column}_{number}": values for number, values in enumerate(each, start=1)}
            new, columns = new.assign(**numbered)[[*numbered, flag]], [*numbered, flag]
        write_beside_input(data, _columns_of(result), new, output)
    if isinstance(new, pd.DataFrame):
        where = f"column {columns[0]}" if len(columns) == 2 else f"columns {columns[0]} to {columns[-2]}"
        click.echo(f"Imputed {new[flag].sum():,} of {len(new):,} rows, in {printable(where)}.", err=True)


def _refuse_flags(given: dict[str, Any], reason: str) -> None:
    for name in (name for name, value in given.items() if value is not None and value is not False):
        raise DataError(f"--{name.replace('_', '-')} {reason}")


def _print_summary(table: pd.DataFrame, json: bool) -> None:
    """Notes are long, and so are numbered under the table."""
    if json:
        _print_json({"statistics": table})
        return
    notes = [note for note in dict.fromkeys(table.get("note", ())) if note]
    if "note" in table:
        marks = {note: f"({number})" for number, note in enumerate(notes, start=1)}
        table = table.assign(note=[marks.get(note, "") for note in table["note"]])
    click.echo(frame_text(table if notes else table.drop(columns="note", errors="ignore")))
    for number, note in enumerate(notes, start=1):
        click.echo(f"({number}) {printable(as_flags(note))}")
    if "tail_low" in table:
        click.echo("tail_low and tail_high are the estimates under lighter and heavier tails than the model's.")


def describe(first: str, second: str, json: bool, **flags: Any) -> None:
    options = {name: value for name in ("statistics", "by", "level") if (value := flags.pop(name)) is not None}
    of_column = {name: flags.pop(name) for name in ("method", "bound")}
    of_model = {name: flags.pop(name) for name in ("model", "separately", "mean_above", "upper", "seed")}
    if not _saved(first) and "~" not in second:
        _refuse_flags(of_model, 'needs a model, as in: latentreg describe FILE "pay ~ educ".')
        with opened(first, flags) as data:
            given = {name: value for name, value in (flags | of_column).items() if value is not None}
            _print_summary(outcome.describe(second, data, **options, **given), json)
        return
    _refuse_flags(of_column, "is for a column without a model, as in: latentreg describe FILE COLUMN.")
    model, separately = of_model.pop("model"), of_model.pop("separately")
    if flags["vcov"] == "bootstrap":
        flags["seed"] = of_model["seed"]
    with _model_and_data(first, second, model, flags) as (request, saved, data):
        if separately and (saved or "by" not in options):
            raise DataError("--separately fits each group, so it needs FILE FORMULA and --by.")
        result = saved or (
            _fit_groups(request, data, options["by"]) if separately else _fit(request, data, options.get("by"))
        )
        _print_summary(result.describe(data=saved and data, **options, **of_model), json)


def rank_test(file: str, formula: str, json: bool, **flags: Any) -> None:
    with opened(file, flags) as data:
        test = ranks.rank_test(formula, data, **flags)
    if json:
        _print_json(asdict(test))
    else:
        click.echo(str(test))
