"""Rewrite public.txt and the tables of docs/configuration.md, and show what was promised before."""

from tests.surface import listing, tables

before, now = listing.FROZEN.read_text().splitlines(), listing.current()
for line in before:
    if line not in now.splitlines():
        print(f"Changed or gone: {line}")
listing.FROZEN.write_text(now)
tables.PAGE.write_text(tables.current())
