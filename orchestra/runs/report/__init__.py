"""`report.html`: one page that shows whether a run learned, and what happened on the way."""
