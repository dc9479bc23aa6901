"""Everything that is promised to users, a line each, as the code has it now."""

import argparse
import dataclasses
import inspect
import json
import re
import typing
from importlib import import_module
from pathlib import Path

import orchestra
from orchestra.cli import build_parser, build_workload_parsers
from orchestra.cli.command import STOPPED_STATUS
from orchestra.config.fields import Rule, default_of, rule_of
from orchestra.config.recipes import PACKAGE, recipe_names
from orchestra.config.schema import FinetuneSettings
from orchestra.contract.registry import built_in_names, import_workload, settings_groups
from orchestra.runs.settings import configure

FROZEN = Path(__file__).with_name("public.txt")
HEADING = """\
# What Orchestra promises. `python -m tests.surface` rewrites this file.
# Lines may be added, and a line may gain an optional argument or a wider range. Any other change
# may break someone's program, and needs its upgrade step in CHANGELOG.md.
"""
PROTOCOLS = ("__add__", "__fspath__", "__getitem__", "__iter__", "__len__", "__str__")


def current():
    sections = {
        "Python": python_names(),
        "Built-in workloads": workload_names(),
        "Commands": commands(),
        "Recipes, each with its run's default name": recipes(),
        "Settings": settings(),
    }
    return HEADING + "".join(
        f"\n# {title}\n" + "".join(f"{line}\n" for line in lines)
        for title, lines in sections.items()
    )


def python_names():
    for name in orchestra.__all__:
        yield from _described(f"orchestra.{name}", getattr(orchestra, name))


def workload_names():
    for workload in built_in_names():
        module = import_module(f"orchestra.workloads.{workload}")
        for name in module.__all__:
            label, thing = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(thing):
                yield from _described(label, thing)
            elif dataclasses.is_dataclass(thing):
                yield f"{label}: a dataclass of the settings below"
            else:
                yield _class_line(label, thing)


def commands():
    parser, verbs = build_parser()
    parsers = {"orchestra": parser}
    for name, verb in verbs.items():
        own = build_workload_parsers(verb, name) if name in built_in_names() else {"": verb}
        parsers |= {f"orchestra {name} {word}".strip(): one for word, one in own.items()}
    for command, one in parsers.items():
        actions = [a for a in one._actions if not isinstance(a, argparse._HelpAction)]
        yield " ".join([command, *(_operand(a) for a in actions if not a.option_strings)])
        yield from (f"{command} {_flag(a)}" for a in actions if a.option_strings)
    yield f"exit status of a stopped run: {STOPPED_STATUS}"
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    for name in sorted(set(re.findall(r"\bORCHESTRA_[A-Z_]+", source))):
        yield f"environment variable {name}"


def recipes():
    for name in recipe_names():
        config = configure(name).config
        yield f"{name}: {config.workload}, {config.run.name}"


def settings():
    for owner, keys in declared_settings().items():
        for key, field, hint in keys:
            rule = vars(rule_of(field)).items()
            limits = [f"{n}={v!r}" for n, v in rule if n != "doc" and v is not getattr(Rule, n)]
            shown = f"{key}: {_type(hint)} = {json.dumps(default_of(field))}"
            yield "; ".join([f"{owner} {shown}", *limits])


def declared_settings():
    """The key, field and type of each setting of the core, and of each built-in workload."""
    found = {"core": list(_fields(orchestra.Config))}
    found["fine-tuning"] = list(_fields(FinetuneSettings, "finetune."))
    common = dataclasses.fields(orchestra.DataSettings)
    for name in built_in_names():
        groups = settings_groups(import_workload(name)()).items()
        keys = [one for group, kind in groups for one in _fields(kind, f"{group}.")]
        found[name] = [one for one in keys if one[1] not in common]
    return found


def _fields(kind, prefix=""):
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(default := default_of(field)):
            yield from _fields(type(default), f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, typing.get_type_hints(kind)[field.name]


def _type(hint):
    return hint.__name__ if inspect.isclass(hint) else str(hint)


def _described(label, thing):
    if inspect.isclass(thing):
        yield _class_line(label, thing)
        yield from _members(label, thing)
        return
    yield label + _signature(thing)
    returned = inspect.signature(thing).return_annotation
    if dataclasses.is_dataclass(returned) and returned.__name__ not in orchestra.__all__:
        yield from _members(f"{label}()", returned)


def _class_line(label, kind):
    bases = [b.__name__ for b in kind.__mro__[1:] if b.__name__ in (*orchestra.__all__, "Mapping")]
    # Orchestra makes these itself.
    is_made_by_users = kind.__name__ not in ("Config", "InputFile", "Run")
    has_arguments = is_made_by_users and inspect.isfunction(kind.__init__)
    arguments = _signature(kind.__init__) if has_arguments else ""
    return f"class {label}{arguments}" + (f", extends {bases[0]}" if bases else "")


def _members(label, kind):
    """Those that the class itself adds."""
    inherited = {name for base in kind.__bases__ if _is_ours(base) for name in dir(base)}
    for name in sorted({*vars(kind), *inspect.get_annotations(kind)}):
        value = inspect.getattr_static(kind, name, None)
        is_function = inspect.isfunction(value) or isinstance(value, classmethod)
        if (name[0] == "_" and name not in PROTOCOLS) or (is_function and name in inherited):
            continue
        if is_function:
            function = getattr(value, "__func__", value)
            required = ", required" if getattr(function, "__isabstractmethod__", False) else ""
            yield f"{label}.{name}{_signature(function)}{required}"
        elif dataclasses.is_dataclass(value) and not inspect.isclass(value):
            yield from _members(f"{label}.{name}", type(value))
        else:
            yield f"{label}.{name}" + (f" = {value}" if type(value) is int else "")


def _is_ours(kind):
    return kind.__module__.startswith("orchestra.")


def _signature(function):
    plain = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "cls")
    ]
    return str(inspect.Signature(plain))


def _operand(action):
    name = action.metavar
    return {"?": f"[{name}]", "*": f"[{name} ...]", "+": f"{name} ..."}.get(action.nargs, name)


def _flag(action):
    value = action.metavar or "|".join(action.choices or ())
    words = [*action.option_strings, value, "(required)" if action.required else ""]
    if value and action.default is not None:
        words.append(f"(default {action.default})")
    return " ".join(filter(None, words))
