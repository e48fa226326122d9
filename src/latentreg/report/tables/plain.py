"""A table as text, Markdown or HTML."""

import re
import textwrap
from html import escape

from rich.cells import cell_len

from latentreg.report.tables.layout import Layout, Row
from latentreg.text import Text

NARROWEST_NOTE = 72  # characters, so that the usual legend stays on one line


class Html(str):
    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(self)


def column_widths(layout: Layout) -> list[int]:
    """In a terminal's cells, of which a Chinese character takes two and an accent none."""
    return [max(cell_len(str(cell)) for cell in column) for column in zip(*layout.rows, strict=True)]


def note_lines(layout: Layout) -> list[str]:
    width = max(sum(column_widths(layout)) + 2 * (len(layout.header) - 1), NARROWEST_NOTE)
    return [line for note in layout.notes for line in textwrap.wrap(note, width, break_on_hyphens=False)]


def text(layout: Layout) -> str:
    widths = column_widths(layout)

    def line(row: Row) -> str:
        label, *figures = map(str, row)
        padded = [" " * (width - cell_len(cell)) + cell for cell, width in zip(figures, widths[1:], strict=True)]
        return "  ".join([label + " " * (widths[0] - cell_len(label)), *padded]).rstrip()

    rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
    lines = [each for rows in layout.sections for each in (*map(line, rows), rule)]
    return Text("\n".join([*lines, *note_lines(layout)]))


def markdown(layout: Layout) -> str:
    def escaped(cell: object) -> str:
        return re.sub(r"([\\`*_\[\]|~$!])", r"\\\1", escape(str(cell), quote=False))

    header, *lines = ["| " + " | ".join(map(escaped, row)) + " |" for row in layout.rows]
    alignment = "|:--|" + "--:|" * (len(layout.header) - 1)
    return Text("\n\n".join(["\n".join([header, alignment, *lines]), *map(escaped, layout.notes)]))


def html(layout: Layout) -> str:
    def line(row: Row, tag: str) -> str:
        styles = ["text-align:left", *["text-align:center"] * (len(row) - 1)]
        cells = [
            f'<{tag} style="{style};padding:0.1em 0.7em">{escape(str(cell))}</{tag}>'
            for cell, style in zip(row, styles, strict=True)
        ]
        return f"<tr>{''.join(cells)}</tr>"

    lines = ['<table style="border-collapse:collapse;border-top:2px solid;border-bottom:2px solid">']
    for at, rows in enumerate(layout.sections):
        section, tag = ("tbody", "td") if at else ("thead", "th")
        lines += [f'<{section} style="border-bottom:1px solid">', *(line(row, tag) for row in rows), f"</{section}>"]
    return Html("\n".join([*lines, "</table>", *(f"<p>{escape(note)}</p>" for note in layout.notes)]))


def html_page(table: str) -> str:
    return f'<!DOCTYPE html>\n<meta charset="utf-8">\n<title>Table</title>\n{table}\n'
