"""A file as the value of an agent's option. It is pinned with its text, and the agent is given a path to it."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, JsonValue

from trialyard.domain.values import Text, Value

MAX_OPTION_FILE_BYTES = 256 * 1024


class OptionFile(Value):
    """The name and the text of a file that an option stands for."""

    model_config = ConfigDict(extra="forbid")

    file_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,127}$")]
    text: Text

    @classmethod
    def of(cls, value: JsonValue) -> Self | None:
        """Return the file that a value is, or None if it has another shape. Raises ValidationError."""
        return (
            cls.model_validate(value) if isinstance(value, dict) and value.keys() == cls.model_fields.keys() else None
        )
