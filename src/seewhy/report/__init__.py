"""The report of `predict` and `evaluate`: one self-contained HTML file. See docs/report.md.

`reporter` is the entry point. A report of an exported file imports no PyTorch.
"""
