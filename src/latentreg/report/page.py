"""One self-contained HTML page about a fit."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from latentreg.errors import DataError, EstimationError, MissingExtraError, printable, warn
from latentreg.inference import statistics
from latentreg.inference.averages import margins
from latentreg.inference.diagnosis import diagnose
from latentreg.inference.fitted import Fitted
from latentreg.inference.prediction import Target
from latentreg.inference.wald import TestResult
from latentreg.report import summary
from latentreg.text import cells, html_table, label_columns

_STYLE = """
body{font:16px/1.5 system-ui,sans-serif;color:#222;background:#fff;max-width:62rem;margin:2rem auto;padding:0 1rem}
h1{margin-bottom:.2rem}h2{margin-top:2.2rem;border-bottom:1px solid #ddd}
table{border-collapse:collapse;font-variant-numeric:tabular-nums;display:block;overflow-x:auto;margin:.8rem 0}
th,td{padding:.15rem .7rem;white-space:pre}
thead th{border-bottom:1px solid #888}tbody tr:nth-child(even){background:#f5f5f5}
dl{display:grid;grid-template-columns:max-content 1fr;gap:.1rem 1rem}dt{color:#666}dd{margin:0;overflow-wrap:anywhere}
.note,.good{padding:.6rem 1rem;border-left:4px solid #D55E00;background:#fdf3ec}
.good{border-color:#009E73;background:#edf8f4}
.plots{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(24rem,100%),1fr));gap:1.5rem}
figure{margin:0}img{width:100%}figcaption{color:#666;font-size:.9rem}
"""
_CAPTIONS = {
    "data": "The data, with the fit and least squares, averaged over the other regressors.",
    "distribution": "How the outcome is spread, beside what the fit implies.",
    "effect": "The average prediction as one regressor changes.",
    "coefficients": "The slopes, beside least squares.",
    "qq": "Residuals follow the line if the errors have the assumed shape.",
    "calibration": "Bars stay near the band if the predicted probabilities are right.",
}


def _paragraph(text: object, style: str = "") -> str:
    return f'<p class="{style}">{escape(printable(text))}</p>'


def _frame(frame: Any) -> str:
    header, *rows = cells(frame.head(summary.MOST_ROWS))
    return html_table([[name.replace("_", " ") for name in header], *rows], label_columns(frame))


def _definitions(items: dict[str, str]) -> str:
    return (
        "<dl>" + "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in items.items()) + "</dl>"
    )


def _beside_least_squares(fitted: Fitted) -> list[str]:
    table = (
        statistics.compare_ols(fitted).reset_index().drop(columns="difference").rename(columns={"ols": "least squares"})
    )
    scale = " Both are on the log scale." if fitted.model.encoder.rule.logged else ""
    return [
        _paragraph(
            "Least squares treats every recorded value as exact. The last column shows how far off that is, in "
            f"percent.{scale}"
        ),
        _frame(table),
    ]


def _effects(fitted: Fitted) -> list[str]:
    kind = fitted.default_kind
    table = margins.marginal_effects(fitted, Target(kind), margins.Averaging(), None, 0.95)
    subject = "as it gets recorded" if kind == "observed" else "without any limit"
    words = (
        f"The average change in {fitted.model.encoder.rule.name}, {subject}, for one more unit of each variable, or "
        "for a change of category."
    )
    return [_paragraph(words), _frame(table.drop(columns="statistic"))]


def _diagnostics(fitted: Fitted) -> list[str]:
    diagnosis = diagnose(fitted, "expected")
    advice = "".join(f"<li>{escape(printable(line))}</li>" for line in diagnosis.advice)
    table = (
        [_frame(diagnosis.tidy().drop(columns=["method", "df", "f_statistic", "denominator_df"], errors="ignore"))]
        if diagnosis.tests
        else []
    )
    return [_paragraph(diagnosis.verdict, "good" if diagnosis.trusted else "note"), *table, f"<ul>{advice}</ul>"]


def _plots(fitted: Fitted) -> list[str]:
    from latentreg.report.plots import Plots

    plots, figures = Plots(fitted), []
    from matplotlib.figure import Figure

    for name, caption in _CAPTIONS.items():
        figure, image = Figure((5.6, 3.9), 130, layout="constrained"), io.BytesIO()
        try:
            getattr(plots, name)(ax=figure.subplots())
        except DataError:
            continue  # this model, or this formula, has no such plot
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure.savefig(image, format="png", metadata={"Software": None})
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        figures.append(f'<figure><img alt="{caption}" src="{source}"><figcaption>{caption}</figcaption></figure>')
    return ['<div class="plots">', *figures, "</div>"]


def _section(title: str, build: Callable[[Fitted], list[str]], fitted: Fitted) -> list[str]:
    try:
        body = build(fitted)
    except MissingExtraError as error:
        warn(f"The report has no plots. {error}")
        body = [_paragraph(error)]
    except (DataError, EstimationError) as error:
        body = [_paragraph(f"Not available. {error}")]
    return [f"<h2>{title}</h2>", *body]


def report(fitted: Fitted, tests: Sequence[TestResult], reword: Callable[[str], str] | None = None) -> str:
    counts, outcome, words = fitted.estimate.counts, fitted.model.encoder.rule.name, fitted.model.wording
    title = escape(printable(f"{fitted.model.title}: {outcome}"))
    sections = {"Beside least squares": _beside_least_squares} if words.unlike_least_squares is None else {}
    sections |= {"Effects": _effects, "Can the fit be trusted?": _diagnostics, "Plots": _plots}
    page = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; style-src '
        "'unsafe-inline'\">",
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        _paragraph(words.story.format(y=outcome, share=f"{1 - counts.exact / counts.total:.1%}")),
        _definitions(summary.facts(fitted) | summary.fit_statistics(fitted)),
        *(_paragraph(note, "note") for note in fitted.estimate.notes),
        "<h2>Estimates</h2>",
        html_table(summary.parameter_rows(fitted, 0.95)),
        *map(_paragraph, tests),
        *(part for name, build in sections.items() for part in _section(name, build, fitted)),
        "</body></html>\n",
    ]
    return "\n".join(page)
