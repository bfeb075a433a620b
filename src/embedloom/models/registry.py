"""From `model.name` to a model: those in this package by name, and a user's class by its path."""

import importlib
import inspect
import logging
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import Field, create_model, field_validator, model_serializer, model_validator
from torch import nn

from embedloom import models
from embedloom.data import Schema
from embedloom.errors import InputError
from embedloom.models.config import Section
from embedloom.models.features import Features

log = logging.getLogger(__name__)

ModelClass = TypeVar("ModelClass", bound=type[nn.Module])

_DEFAULT = "loom"
_ALWAYS_STORED_BY_0_1 = {"bottom": [64], "top": [256, 128], "cross_layers": 2, "cross_rank": 64}


class MemoryNeed(NamedTuple):
    """The size of a model's largest layer, and what to tell a user for whom it is too large."""

    weights: int
    activations: int
    """For each row of a batch."""
    cause: str
    remedy: str


class Architecture(Section):
    """The base of a model's config: its keys in `[model]`, which are its keyword arguments too."""

    adaptive: ClassVar[bool] = False
    """Whether the model is trained with the settings that `ranking/defaults.py` chooses."""
    looks_up_all: ClassVar[bool] = False
    """Whether a forward pass calls each of the model's encoders once, for all of its features.

    Several ranks then fetch all rows in one exchange, and send their keys a step ahead.
    """

    def memory_need(self, schema: Schema) -> MemoryNeed | None:
        """Override this if the model can outgrow memory on wide data, to be refused up front."""
        return None


_MODELS: dict[str, tuple[type[nn.Module], type[Architecture]]] = {}


def register(name: str, config: type[Architecture]) -> Callable[[ModelClass], ModelClass]:
    """Return a class decorator that makes a model of this package available as `model.name`.

    The class is built as `Class(features, **keys)`, with the keys of `config`. Models may share a
    key if they give it the same type. Each keeps its own default.
    """

    def decorate(model: ModelClass) -> ModelClass:
        _MODELS[name] = model, config
        return model

    return decorate


def is_adaptive(keys: Mapping[str, Any]) -> bool:
    """Return whether a config with these dotted keys has its training settings chosen for it."""
    section = {key.split(".")[1]: value for key, value in keys.items() if key.startswith("model.")}
    model = _MODELS.get(str(_chosen_name(section)))
    return model is not None and model[1].adaptive


def _chosen_name(section: Mapping[str, Any]) -> Any:
    """Return the `model.name` that the keys given in `[model]` stand for.

    Without a name that is the default model, unless it lacks one of the keys and exactly one other
    model has them all.
    """
    keys = section.keys() - ModelChoice.model_fields.keys()
    fitting = [name for name, (_, config) in _MODELS.items() if keys <= config.model_fields.keys()]
    return section.get("name", fitting[0] if len(fitting) == 1 else _DEFAULT)


class ModelChoice(Section):
    """The keys of `[model]` that belong to no one model."""

    name: str = _DEFAULT
    """A built-in model, such as loom, dlrm or din, or your own class as package.module:Class."""
    options: dict[str, Any] = Field(default={})
    """Keyword arguments for your own class."""

    @property
    def architecture(self) -> Architecture | None:
        """The chosen model's own config, or None for a user's class."""
        if self.name not in _MODELS:
            return None
        _, config = _MODELS[self.name]
        return config(**{key: getattr(self, key) for key in config.model_fields})

    def build(self, features: Features, trusted_class: str | None) -> nn.Module:
        """Build the model. No other code imports a class that a config names.

        Args:
            features: The model's tables.
            trusted_class: The `model.name` that the caller gave. A config may come from a folder
                that someone else made, so a user's class is imported only if it is this one.

        Raises:
            InputError: If the class is not the trusted one, cannot be imported, or does not take
                `model.options`.
        """
        if "name" not in self.model_fields_set and self.name != _DEFAULT:
            log.info("The model is %s, since no other has the model keys that are set", self.name)
        for key in self._unused_keys():
            log.warning("model.%s has no effect on %s", key, self.name)
        if (architecture := self.architecture) is not None:
            return _MODELS[self.name][0](features, **dict(architecture))
        if self.name != trusted_class:
            raise InputError(
                f"the model needs the class {self.name}, and importing that runs its code. If you "
                f"trust it, name it yourself: --set model.name={self.name}, or in el.Predictor "
                f"model={self.name!r}"
            )
        own_class = _import_class(trusted_class)
        try:
            inspect.signature(own_class).bind(features, **self.options)
        except TypeError as error:
            raise InputError(
                f"{self.name} must take (features, **model.options): {error}"
            ) from None
        return own_class(features, **self.options)

    def _own_keys(self) -> set[str]:
        return {*ModelChoice.model_fields, *dict(self.architecture or {})}

    def _unused_keys(self) -> list[str]:
        """The keys of other models that were set."""
        keys = self.model_fields_set - self._own_keys()
        if self.model_fields_set >= _ALWAYS_STORED_BY_0_1.keys():
            keys -= {k for k, value in _ALWAYS_STORED_BY_0_1.items() if getattr(self, k) == value}
        return sorted(keys)

    @model_serializer(mode="wrap")
    def _with_own_keys_only(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        own = self._own_keys()
        return {key: value for key, value in serialize(self).items() if key in own}

    @model_validator(mode="wrap")
    @classmethod
    def _with_own_defaults(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        name = _chosen_name(values)
        defaults = dict(_MODELS[name][1]()) if isinstance(name, str) and name in _MODELS else {}
        section = validate(defaults | {"name": name} | values)
        section.model_fields_set.intersection_update(values)
        return section

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in _MODELS and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
            known = ", ".join(sorted(_MODELS))
            raise ValueError(f"it should be {known}, or a class as package.module:Class")
        return name

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.architecture is not None and self.options:
            raise ValueError(f"options are for a class of your own, not for {self.name}")
        return self


def model_section() -> type[ModelChoice]:
    """Import every file of this package, and return the `[model]` section with all models' keys."""
    for module in pkgutil.iter_modules(models.__path__):
        importlib.import_module(f"{models.__name__}.{module.name}")
    keys: dict[str, Any] = {}
    for name in sorted(_MODELS, key=lambda name: (name != _DEFAULT, name)):
        for key, field in _MODELS[name][1].model_fields.items():
            keys.setdefault(key, (field.annotation, field))
    doc = "The network above the tables."
    return create_model("ModelConfig", __base__=ModelChoice, __doc__=doc, **keys)


def _import_class(path: str) -> type[nn.Module]:
    module_name, _, class_name = path.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # the current folder, after everything that is installed
    try:
        found = getattr(importlib.import_module(module_name), class_name, None)
    except ImportError as error:
        raise InputError(f"model.name: cannot import {module_name}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"model.name: {module_name} has no torch.nn.Module class {class_name}")
    return found
