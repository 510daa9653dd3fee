"""What `kdjax.distill` returns."""

from pathlib import Path
from typing import Any

from kdjax.formats.model_folder import load
from kdjax.models.predictor import Predictor


class Summary(dict[str, Any]):
    """What summary.json holds, by role. A notebook shows it as the verdict and a table."""

    def __init__(
        self, entries: dict[str, Any], workdir: Path, html: str | None, trust: Any
    ) -> None:
        super().__init__(entries)
        self.workdir, self._html, self._trust = workdir, html, trust

    def load(self, role: str = "student") -> Predictor:
        """The student or the baseline, as `kdjax.load` gives it."""
        return load(self.workdir / role, trust=self._trust)

    def _repr_html_(self) -> str | None:
        return self._html

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)  # the student's class may not survive a copy or a pickle
