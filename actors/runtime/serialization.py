"""Serializes RPC calls and results. Optimized for small dataclasses, of which a turn has dozens."""

import dataclasses
import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ray import cloudpickle

from ...protocols.errors import InputError

deserialize_value = pickle.loads


class MissingModuleError(InputError):
    """An actor cannot import the module that defines a user's object."""

    module_name = ""


def serialize_value(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def serialize_user_value(value: object) -> bytes:
    """Uses the standard reducer, since a user's dataclass may do more in its constructor than set its fields."""
    try:
        return cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"Tasks and teams run in actors, and a {type(value).__name__} cannot be pickled: {error}. "
            "Create locks, connections and files in the task's start(), or at module level."
        ) from None


def deserialize_user_value(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except ModuleNotFoundError as error:
        missing_module_error = MissingModuleError(f"An actor cannot import {error.name}. Install it on every node.")
        missing_module_error.module_name = error.name or ""
        raise missing_module_error from None


def register_by_value(module_name: str) -> None:
    """From now on, the classes and functions of this module are sent to actors as code, not by name."""
    if module_name in sys.modules:
        cloudpickle.register_pickle_by_value(sys.modules[module_name])


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # The default reducer looks up a dataclass's fields for every instance, when pickling and when unpickling.
        get_arguments = _make_arguments_getter(type(obj))
        return (type(obj), get_arguments(obj)) if get_arguments else super().reducer_override(obj)


@functools.cache
def _make_arguments_getter(value_type: type) -> Callable[[Any], tuple[Any, ...]] | None:
    """Returns None unless `value_type` is a dataclass whose whole state is its constructor's arguments."""
    if not (dataclasses.is_dataclass(value_type) and "__slots__" in vars(value_type)):
        return None
    field_names = tuple(field.name for field in dataclasses.fields(value_type))
    return (
        operator.attrgetter(*field_names)
        if len(field_names) > 1 and field_names == vars(value_type).get("__match_args__")
        else None
    )
