"""A tqdm bar that suits wherever standard output goes."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING, NoReturn

from tqdm import tqdm

if TYPE_CHECKING:
    _Tqdm = tqdm[NoReturn]
else:
    _Tqdm = tqdm

SECONDS_BETWEEN_REDRAWS = 0.1
SECONDS_BETWEEN_LOG_LINES = 30.0


class Line(_Tqdm):
    """Redrawn with carriage returns alone, since notebooks cannot move the cursor up. Log files get no redrawing."""

    monitor_interval = 0  # tqdm's monitor thread would be alive while loader workers are forked.

    def __init__(self, description: str, position: int, bar_format: str | None = None, *, disable: bool) -> None:
        self._is_live = sys.stdout is not None and (sys.stdout.isatty() or _in_notebook())
        super().__init__(
            desc=description,
            position=position,
            bar_format=bar_format,
            disable=disable,
            file=sys.stdout if self._is_live else _Nowhere(),
            mininterval=SECONDS_BETWEEN_REDRAWS if self._is_live else SECONDS_BETWEEN_LOG_LINES,
            ncols=None if self._is_live else 0,
            dynamic_ncols=self._is_live and not _in_notebook(),
            smoothing=0,
        )

    def report(self) -> None:
        """Redraw, or write a line to the log."""
        if self._is_live:
            self.refresh()
        else:
            print(self, flush=True)


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")
