import ast
import inspect

import orchestra
from tests.surface import listing, tables

REFRESH = "Run `python -m tests.surface`."


def test_nothing_that_was_promised_has_changed_and_nothing_is_promised_by_accident():
    frozen, now = listing.FROZEN.read_text().splitlines(), listing.current().splitlines()
    remedy = "This may break users. Put it back, or give the upgrade step in CHANGELOG.md."
    assert [line for line in frozen if line not in now] == [], remedy
    assert [line for line in now if line not in frozen] == [], f"This would be promised. {REFRESH}"


def test_the_tables_of_settings_are_the_schemas():
    assert tables.PAGE.read_text() == tables.current(), REFRESH


def test_type_checkers_see_the_names_that_the_package_has():
    imports = [
        (alias.asname, node.module)
        for node in ast.walk(ast.parse(inspect.getsource(orchestra)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("orchestra.")
        for alias in node.names
    ]
    assert dict(imports) == {
        name: getattr(orchestra, name).__module__ for name in orchestra.__all__
    }
