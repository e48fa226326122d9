site_name: latentreg
site_description: Regression for top-coded, censored, truncated, bracketed and selected outcomes
strict: true
use_directory_urls: false  # so that the site also works when opened from disk
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/site_hooks.py
validation:
  omitted_files: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Top-coded pay: tutorial-pay.md
      - Non-detects: tutorial-non-detects.md
      - A selected sample: tutorial-selection.md
      - choosing.md
      - from-stata-and-r.md
  - Data:
      - formulas.md
      - data.md
      - limits.md
      - brackets.md
  - Models:
      - models.md
      - distributions.md
      - fixed-effects.md
      - mixed.md
      - selection.md
      - instruments.md
  - Results:
      - Standard errors and tests: inference.md
      - diagnostics.md
      - Predictions and effects: results.md
      - tables.md
      - Imputation and groups: imputation.md
      - Inequality and other summaries: inequality.md
      - Summaries with non-detects: summaries.md
      - Many analytes: analytes.md
  - Other ways to run:
      - command-line.md
      - scikit-learn.md
      - boosting.md
      - serving.md
      - large-data.md
  - API reference:
      - Overview: reference.md
      - Models: reference/models.md
      - The fit: reference/fit.md
      - Plots: reference/plots.md
      - Groups, tables and files: reference/tools.md
      - Distributions: reference/distributions.md
      - scikit-learn: reference/sklearn.md
  - Background:
      - Mathematics: mathematics.md
      - accuracy.md
      - speed.md
      - design.md
      - Data sets: datasets/README.md

theme:
  name: material
  font: false  # the default fonts come from another host
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
extra_css:
  - site.css

markdown_extensions:
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # some names and docstrings exist only once the package is imported
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false  # the options that all models share arrive as **keywords
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
