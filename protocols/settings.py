"""The base of every section of the config."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable, and rejects unknown keys. A field's docstring is its documentation."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
