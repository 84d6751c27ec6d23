"""The rows of a CSV of pixels, whatever its delimiter, and whatever stands around its table."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mnist_api.recipe import Data
from mnist_trainer.data.dataset import invalid_data
from mnist_trainer.data.formats.lines import DELIMITERS, Lines, split_cells, trimmed

_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


class Rows:
    """Iterates over line numbers and cells, from the header or the first image on. It can do so again."""

    def __init__(self, path: Path, options: Data) -> None:
        self.path = path
        self._lines = Lines(path, options)
        sample = self._lines.sample()
        widths = {each: _usual_width(sample, each) for each in DELIMITERS}
        # With decimal commas a line has more commas than semicolons, so the order decides, not the count.
        self._delimiter = next((each for each in DELIMITERS if widths[each] > 2), ",")
        self._width = widths[self._delimiter]
        if self._width <= 2:
            raise invalid_data(
                f"{path} is no table of images: give a CSV with a label column and a column for each pixel, "
                "or a folder with the pictures and a CSV of their file names and labels"
            )

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        begun = False
        for line, cells in self._lines.rows(self._delimiter):
            if (begun or not self._is_title(cells)) and not self._is_comment(cells):
                begun = True
                yield line, cells

    def _is_title(self, cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell.strip()]
        numbers = sum(map(is_number, filled))
        return len(filled) <= max(1, self._width // 2) and (len(filled) <= 2 or 2 * numbers <= len(filled))

    def _is_comment(self, cells: list[str]) -> bool:
        return cells[0].startswith("#") and len(cells) <= self._width // 2


def _usual_width(lines: list[str], delimiter: str) -> int:
    rows = list(map(trimmed, split_cells(lines, delimiter)))
    # Weighted by cells, so that a few title lines do not outvote a short table.
    cells = Counter[int]()
    for row in rows:
        cells[len(row)] += len(row)
    width = max(cells, key=cells.__getitem__, default=0)
    numeric = any(len(row) == width and 2 * sum(map(is_number, row)) >= width - 1 for row in rows)
    return width if numeric else 0
