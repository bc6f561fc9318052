"""Shows what a lowering did, as text and as a page. It reads only the report's JSON."""

from lowerkit.report.report import Report

__all__ = ["Report"]
