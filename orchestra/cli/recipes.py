"""`orchestra recipes`."""

from argparse import ArgumentParser, Namespace

from orchestra.cli.command import Command, Result


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", nargs="?", help="print this one")


def _run(options: Namespace) -> Result:
    from orchestra.config.recipes import recipe_file, recipe_names
    from orchestra.config.yaml_text import read_text, read_yaml

    if options.recipe:
        path = recipe_file(options.recipe)
        fields = {"name": path.stem, "settings": read_yaml(path)}
        return Result(fields, lambda: print(read_text(path), end=""))
    headings = {
        name: read_text(recipe_file(name)).partition("\n")[0].lstrip("# ")
        for name in recipe_names()
    }
    width = max(map(len, headings))
    listing = "\n".join(f"{name:{width}}  {heading}" for name, heading in headings.items())
    return Result({"recipes": headings}, lambda: print(listing))


COMMAND = Command("list the recipes, or print one to edit", _add_arguments, _run)
