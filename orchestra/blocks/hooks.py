"""Refusing a method that was meant as a hook, and that under its name would never be called."""

import difflib
import re

from orchestra.blocks import usage
from orchestra.blocks.user_code import functions_of
from orchestra.errors import ConfigError

_VERB = re.compile(r"^(configure|create|build|make|get|setup)_")
_IN_OTHER_LIBRARIES = {
    "lr_scheduler": "schedule",
    "lr_schedule": "schedule",
    "optimizer_and_scheduler": "optimizer",
    "param_groups": "parameter_groups",
    "on_evaluate": "after_evaluation",
    "after_eval": "after_evaluation",
    "on_validation_end": "after_evaluation",
    "on_validation_epoch_end": "after_evaluation",
}
_OTHER_STEPS = ("training_step", "train_step", "validation_step", "eval_step", "evaluation_step")
_LIKENESS = 0.84


def require_known_hooks(thing: object, base: type) -> None:
    """A near name passes if the class's own code uses it, or defines the hook itself as well."""
    kind, authorship = type(thing), usage.Authorship(type(thing))
    own = {name for one in kind.__mro__ if authorship.is_users(one) for name in vars(one)}
    own |= {name for name, value in vars(thing).items() if callable(value)}
    hooks = [name for name in vars(base) if not name.startswith("_")]
    hooks = [name for name in hooks if name != "encode"]  # Many have an `encoder` of their own.
    used = {name for function in functions_of(kind, dir(kind)) for name in usage.names(function)}
    for name in sorted(own - used - set(hooks)):
        member = vars(thing).get(name, getattr(kind, name, None))
        if name.startswith("_") or not (hook := _meant(name, hooks)):
            continue
        is_alike = callable(member) == callable(getattr(base, hook))
        if is_alike and (hook not in own or name in _OTHER_STEPS):
            raise ConfigError(
                f"{kind.__name__}.{name} would never be used: Orchestra looks for '{hook}'. "
                f"Name it so, or if it is no hook, '_{name}'."
            )


def _meant(name: str, hooks: list[str]) -> str | None:
    plain = _VERB.sub("", name.lower())
    plain = "step" if name in _OTHER_STEPS else _IN_OTHER_LIBRARIES.get(plain, plain)
    return next(iter(difflib.get_close_matches(plain, hooks, n=1, cutoff=_LIKENESS)), None)
