"""`mix` as recipes and command lines give it. Its keys are the user's, so no dataclass has them."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestra.config.fields import Rule
from orchestra.config.mix import SIZE, WEIGHT, Mix, checked_weight
from orchestra.config.recipes import Layer
from orchestra.config.values import Schema, absolute, plain, resolved, update, value_in
from orchestra.errors import ConfigError

MIX = "mix"
_LONGEST_NAME = 100
_FORM = "such as mix.human.path=hg38.fa"


class GivenMix:
    """Later layers change single keys of earlier ones' sources. `data.path` replaces them all."""

    def __init__(self, schema: Schema) -> None:
        self._keys = {
            key.removeprefix("data."): leaf
            for key, leaf in schema.items()
            if key.startswith("data.") and key.count(".") == 1
        }
        self._sources: dict[str, dict[str, Any]] = {}
        self._origins: dict[tuple[str, str], str] = {}

    def take_from(self, layer: Layer) -> Layer:
        """Gives the rest of the layer."""
        own = {k: v for k, v in layer.values.items() if str(k).partition(".")[0] == MIX}
        rest = {key: value for key, value in layer.values.items() if key not in own}
        nested = rest["data"] if isinstance(rest.get("data"), Mapping) else {}
        has_path = rest.get("data.path", nested.get("path")) not in (None, "null")
        where = f"{layer.origin}: " if layer.origin else ""
        if has_path:
            self._sources.clear()
        for key, given in own.items():
            self._take(key.split(".", 3)[1:], given, layer, where)
        if own and self._sources:
            if has_path:
                raise ConfigError(f"{where}Set data.path or mix, not both.")
            if "data.path" not in rest and "path" not in nested:
                rest["data.path"] = None if layer.typed else "null"
        return replace(layer, values=rest)

    def written(self) -> dict[str, Any]:
        return {f"{MIX}.{name}.{key}": value for name, key, value in self._entries()}

    def resolved(self, tree: DictConfig, data: type) -> Mix | None:
        """Each value is typed and checked as that of `data.*` would be."""
        if not self._sources:
            return None
        tree[MIX] = OmegaConf.structured(data)
        OmegaConf.set_readonly(tree[MIX], False)
        mix: Mix = {name: {"path": None, WEIGHT: None} for name in self._sources}
        for name, key, value in self._entries():
            label = f"{self._origins[name, key]}{MIX}.{name}.{key}"
            if key == WEIGHT:
                mix[name][key] = checked_weight(label, value)
                continue
            hint, rule = self._keys[key]
            update(tree, f"{MIX}.{key}", value, hint, f"{label}={value!s:.200}")
            try:
                rule.enforce(label, value := resolved(tree, f"{MIX}.{key}"))
            except OmegaConfBaseException as error:
                raise ConfigError(f"{label}: {str(error).splitlines()[0]}") from None
            mix[name][key] = absolute(value) if rule.path and value is not None else plain(value)
        return mix

    def _entries(self) -> Iterator[tuple[str, str, Any]]:
        return ((name, *item) for name, own in self._sources.items() for item in own.items())

    def _take(self, place: list[str], given: Any, layer: Layer, where: str) -> None:
        """`place` is what follows `mix` in the key: a source, one of its keys, and a step."""
        if len(place) >= 2:
            self._set(place, given, layer, where)
            return
        if not layer.typed and (given == "null" or given.startswith("{")):
            given, layer = value_in(given, layer, Any, Rule()), replace(layer, typed=True)
        if given is None:
            for name in place or list(self._sources):
                self._sources.pop(name, None)
        elif isinstance(given, Mapping) and given:
            for key, value in given.items():
                text = str(plain(key, as_written=True))
                self._take([*place, text], value, layer, where)
        elif place and not isinstance(given, Mapping):
            self._set([*place, "path"], given, layer, where)
        else:
            raise ConfigError(
                f"{where}{'.'.join([MIX, *place])} must name each source's path, {_FORM}."
            )

    def _set(self, place: list[str], given: Any, layer: Layer, where: str) -> None:
        name, key, *step = place
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or {*"./"} & {*name}:
            raise ConfigError(
                f"{where}{name!r:.120} cannot name a source of mix. Choose a name of at most "
                f"{_LONGEST_NAME} characters, with no dot or slash."
            )
        if key != WEIGHT and (key not in self._keys or step):
            near = difflib.get_close_matches(key.lower(), [*self._keys, WEIGHT], n=1, cutoff=0)
            raise ConfigError(
                f"{where}There is no setting {'.'.join([MIX, *place])!r:.200}. The nearest is "
                f"'mix.{name}.{near[0]}'."
            )
        source = self._sources.setdefault(name, {})
        value = value_in(given, layer, *self._keys.get(key, (Any, Rule())))
        if step:
            earlier = source.get(WEIGHT)
            value = {
                **(
                    earlier
                    if isinstance(earlier, dict)
                    else {0: SIZE if earlier is None else earlier}
                ),
                step[0]: value,
            }
        source[key], self._origins[name, key] = value, where
