"""`orchestra recipes`."""

from argparse import ArgumentParser, Namespace

from orchestra.cli.command import Command, Result


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", nargs="?", help="print this one")


def _run(options: Namespace) -> Result:
    from orchestra.config.recipes import read_yaml, recipe_file, recipe_names

    if options.recipe:
        path = recipe_file(options.recipe)
        fields = {"name": path.stem, "settings": read_yaml(path)}
        return Result(fields, lambda: print(path.read_text(errors="replace"), end=""))
    headings = {
        name: recipe_file(name).read_text().partition("\n")[0].lstrip("# ")
        for name in recipe_names()
    }
    width = max(map(len, headings))
    listing = "\n".join(f"{name:{width}}  {heading}" for name, heading in headings.items())
    return Result({"recipes": headings}, lambda: print(listing))


COMMAND = Command("list the recipes, or print one to edit", _add_arguments, _run)
