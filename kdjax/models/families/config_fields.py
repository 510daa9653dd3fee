"""Reads another library's model config, and records which of its fields were considered."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn


class UnsupportedConfigError(Exception):
    """No built-in model computes what a config describes. The message is `field=value`."""


class ConfigFields:
    """A config whose fields must each be read, required to have a value, or declared inert."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.considered_names: set[str] = set()

    @property
    def unknown_names(self) -> list[str]:
        return sorted(self._values.keys() - self.considered_names)

    def get(self, name: str, default: Any = None) -> Any:
        self.considered_names.add(name)
        return self._values.get(name, default)

    def get_size(self, name: str, default: int) -> int:
        """Returns a field that must be a positive integer."""
        value = self.get(name, default)
        if type(value) is not int or value < 1:
            self.reject(name)
        return value

    def require(self, **expected_values: Any) -> None:
        """Rejects any other value. An omitted field passes, so give the library's default."""
        for name, expected in expected_values.items():
            if self.get(name, expected) != expected:
                self.reject(name)

    def require_unset(self, *names: str) -> None:
        """Rejects any value but null, false or an empty one."""
        for name in names:
            if self.get(name):
                self.reject(name)

    def ignore(self, *names: str) -> None:
        """Declares that these fields do not affect the outputs at inference."""
        self.considered_names.update(names)

    def reject(self, name: str) -> NoReturn:
        raise UnsupportedConfigError(f"{name[:80]}={json.dumps(self._values.get(name))[:80]}")
