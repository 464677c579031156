"""How many tokens stand for an image of a given size, and in what arrangement."""

from typing import NamedTuple

from msgspec import Struct


class Grid(NamedTuple):
    """The tiles that an image is spread over, and those of their patches that it covers."""

    tiles_high: int
    tiles_wide: int
    rows: range
    columns: range


class ImageLayout(Struct, frozen=True):
    """The tower sees square tiles, and gives a token for each patch. An image is always shown whole as one tile."""

    token: int
    placeholder: str  # that token's text
    tile: int  # pixels on a side
    patches: int  # on a tile's side
    canvases: tuple[tuple[int, int], ...]  # heights and widths on which it may be shown again, in more detail

    def tokens(self, width: int, height: int) -> int:
        grid = self.grid(width, height)
        return self.patches**2 + (len(grid.rows) * (len(grid.columns) + 1) if grid else 0)  # a token ends each row

    def grid(self, width: int, height: int) -> Grid | None:
        """On the canvas that keeps most of the image's pixels, and of those the smallest."""

        def merit(canvas: tuple[int, int]) -> tuple[int, int]:
            zoom = min(canvas[0] / height, canvas[1] / width)
            return min(int(width * zoom) * int(height * zoom), width * height), -canvas[0] * canvas[1]

        if not self.canvases:
            return None
        high, wide = (side // self.tile for side in max(self.canvases, key=merit))
        rows, columns = high * self.patches, wide * self.patches
        if width * rows > height * columns:
            return Grid(high, wide, _centred(height * columns // width, rows), range(columns))
        return Grid(high, wide, range(rows), _centred(width * rows // height, columns))


def _centred(length: int, room: int) -> range:
    margin = (room - length) // 2
    return range(margin, room - margin)
