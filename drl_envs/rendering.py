"""Rendering of states as a grid of cells, in text or as an RGB image."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from drl_envs.arrays import Floats

type Image = NDArray[np.uint8]
type Frame = str | Image

MAX_CELLS = 2**24
IMAGE_PIXELS = 600
MAX_CELL_PIXELS = 48
BACKGROUND_COLOUR = (255, 255, 255)
LIGHT_COLOUR = (226, 232, 240)
DARK_COLOUR = (100, 130, 180)
TERMINAL_COLOUR = (20, 140, 90)
AGENT_COLOUR = (230, 85, 13)


@dataclass(frozen=True, eq=False)
class CellLayout:
    """One cell per state, in row-major order.

    The last `n_terminal` states are marked as terminal. `shades`, (S,) in [0, 1], darkens the
    cells of an image.
    """

    n_states: int
    n_columns: int
    n_terminal: int = 0
    shades: Floats | None = None

    def __post_init__(self) -> None:
        if self.n_states > MAX_CELLS:
            raise ValueError(
                f"rendering needs {self.n_states:,} cells, above the limit of {MAX_CELLS:,}"
            )

    def render_text(self, state: int) -> str:
        """Show `state` as @, terminal states as G and all other states as dots."""
        cells = "." * (self.n_states - self.n_terminal) + "G" * self.n_terminal
        cells = f"{cells[:state]}@{cells[state + 1 :]}"
        row_starts = range(0, self.n_states, self.n_columns)
        return "".join(f"{cells[start : start + self.n_columns]}\n" for start in row_starts)

    def render_image(self, state: int) -> Image:
        """Return a (height, width, 3) image with a disc on the cell of `state`."""
        image = self._background.copy()
        cell_pixels = self._cell_pixels
        centre = (
            cell_pixels * np.array(divmod(state, self.n_columns))
            + (cell_pixels - self._gap_pixels - 1) / 2
        )
        # The minimum radius keeps the disc visible when cells are a few pixels wide.
        radius = max(0.36 * cell_pixels, min(image.shape[:2]) / 70)
        rows, columns = (
            np.arange(max(0, int(coordinate - radius)), min(size, int(coordinate + radius) + 2))
            for coordinate, size in zip(centre, image.shape[:2], strict=True)
        )
        in_disc = np.hypot(rows[:, None] - centre[0], columns - centre[1]) <= radius
        image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1][in_disc] = AGENT_COLOUR
        return image

    @property
    def _n_rows(self) -> int:
        return -(-self.n_states // self.n_columns)

    @property
    def _cell_pixels(self) -> int:
        # Even where possible: video encoders require even image dimensions.
        cell_pixels = min(MAX_CELL_PIXELS, IMAGE_PIXELS // max(self._n_rows, self.n_columns))
        return max(1, cell_pixels - cell_pixels % 2)

    @property
    def _gap_pixels(self) -> int:
        return (self._cell_pixels >= 6) + (self._cell_pixels >= 24)

    @cached_property
    def _background(self) -> Image:
        colours = np.full((self._n_rows * self.n_columns, 3), BACKGROUND_COLOUR, np.uint8)
        colour_map = np.linspace(LIGHT_COLOUR, DARK_COLOUR, 256).astype(np.uint8)
        shades = 0 if self.shades is None else (255 * self.shades).astype(np.uint8)
        colours[: self.n_states] = colour_map[shades]
        colours[self.n_states - self.n_terminal : self.n_states] = TERMINAL_COLOUR
        cell_pixels, filled_pixels = self._cell_pixels, self._cell_pixels - self._gap_pixels
        pixels = np.full(
            (self._n_rows, cell_pixels, self.n_columns, cell_pixels, 3), BACKGROUND_COLOUR, np.uint8
        )
        pixels[:, :filled_pixels, :, :filled_pixels] = colours.reshape(
            self._n_rows, 1, self.n_columns, 1, 3
        )
        return pixels.reshape(self._n_rows * cell_pixels, self.n_columns * cell_pixels, 3)
