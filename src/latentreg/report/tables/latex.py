"""A table as LaTeX that needs only booktabs, and compiles with pdfLaTeX, XeLaTeX or LuaLaTeX."""

import re
import unicodedata

from latentreg.errors import listing, warn
from latentreg.report.tables.layout import Cell, Layout
from latentreg.report.tables.plain import note_lines
from latentreg.text import Text


def _in_t1(code: str) -> str:
    """For characters that LaTeX's default font encoding lacks."""
    return rf"{{\fontencoding{{T1}}\selectfont{code}}}"


def _pairs(characters: str, names: str) -> list[tuple[str, str]]:
    return list(zip(characters, names.split(), strict=True))


_MATHS = [
    *_pairs(
        "αβγδεζηθικλμνξπρςσ",
        "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma sigma",
    ),
    *_pairs(
        "τυφχψωϵϕΓΔΘΛΞΠΣΥΦΨΩ",
        "tau upsilon varphi chi psi omega epsilon phi Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    ),
    *_pairs(
        "≤≥≠≈≡∼∞∈∑∂∆⋅→←↔↑↓⇒ℓ∗",
        "leq geq neq approx equiv sim infty in sum partial Delta cdot to gets leftrightarrow "
        "uparrow downarrow Rightarrow ell ast",
    ),
]
_T1_ONLY = _pairs(
    '"«»‹›„‚ðÐþÞđĐŋŊ',
    "textquotedbl guillemotleft guillemotright guilsinglleft guilsinglright quotedblbase quotesinglbase "
    "dh DH th TH dj DJ ng NG",
)
_SPELLINGS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}"},
    **{character: f"$\\{name}$" for character, name in _MATHS},
    **{character: _in_t1(f"\\{name}") for character, name in _T1_ONLY},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),  # Greek letters that look like Latin ones
    **{character: f"$^{{{digit}}}$" for character, digit in zip("⁰⁴⁵⁶⁷⁸⁹⁺⁻", "0456789+-", strict=True)},
    **{character: f"$_{{{digit}}}$" for character, digit in zip("₀₁₂₃₄₅₆₇₈₉ₜᵢ", "0123456789ti", strict=True)},
    **{
        "\u2212": "$-$",
        "√": r"$\surd$",
        "\u2032": "$'$",
        "\u2009": r"\,",
        "\u202f": r"\,",
        "\u2011": "-",
        "\u2010": "-",
    },
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327\u0328",
        "`'^~=u.\"rHvdck",
        strict=True,
    )
)
_OGONEK, _BELOW = "\u0328", "\u0323\u0327\u0328"
# What every engine reads as it stands.
_NATIVE = re.compile("[ -~\xa0-\xffıłŁœŒșȘțȚ–—‘’“”†‡•…‰€™]")


def _character(character: str) -> str | None:
    """None if pdfLaTeX has no such character."""
    if character in _SPELLINGS:
        return _SPELLINGS[character]
    if _NATIVE.fullmatch(character):
        return character
    decomposed = unicodedata.normalize("NFD", character)
    code, accents = decomposed[0], decomposed[1:]
    if not (code.isascii() and code.isalpha() and set(accents) <= _ACCENTS.keys()):
        return None
    if sum(accent not in _BELOW for accent in accents) > 1:
        return None
    for accent in reversed(accents):  # TeX can set an accent below an accented letter, but none above one
        code = f"\\{_ACCENTS[accent]}{{{code}}}"
    return _in_t1(code) if _OGONEK in accents else code


def _escaped(text: str) -> str:
    text = "".join(_character(character) or character for character in unicodedata.normalize("NFC", text))
    text = re.sub(r"([-',])(?=\1)", r"\1{}", text)  # two of these would join into a dash or a quotation mark
    # After a line's closing backslashes or a rule, a bracket or star would be read as their option.
    return "{}" + text if text.lstrip().startswith(("[", "*")) else text


def _cell(cell: Cell) -> str:
    if cell.value is None:
        return _escaped(cell.text)
    number, _, exponent = re.sub("^-", "$-$", cell.text).partition("e")
    if exponent:
        number += rf"$\times 10^{{{int(exponent)}}}$"
    if cell.is_error:
        return f"({number})"
    if set(cell.stars) == {"*"}:
        return f"{number}$^{{{cell.stars}}}$"
    return rf"{number}\textsuperscript{{{_escaped(cell.stars)}}}" if cell.stars else number


def tabular(layout: Layout) -> str:
    width = len(layout.header)
    sections = ["\n".join(" & ".join(map(_cell, row)) + r" \\" for row in rows) for rows in layout.sections]
    notes = [rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_escaped(line)}}} \\" for line in note_lines(layout)]
    opening = rf"\begin{{tabular}}{{l{'c' * (width - 1)}}}"
    code = "\n".join([opening, r"\toprule", "\n\\midrule\n".join(sections), r"\bottomrule", *notes, r"\end{tabular}"])
    if foreign := [each for each in dict.fromkeys(code) if not each.isascii() and _character(each) is None]:
        warn(
            f"pdfLaTeX has no {listing(foreign)}. Compile the table with XeLaTeX or LuaLaTeX and a font that has "
            "them, or give other names with labels=."
        )
    return Text(code)
