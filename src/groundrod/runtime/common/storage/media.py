"""media.json: the images, sounds, texts and tables that the report shows."""

from typing import Literal

from pydantic import BaseModel

Kind = Literal["image/png", "image/jpeg", "image/gif", "audio/wav", "audio/mpeg", "audio/ogg"]


class Item(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """A text, or else the caption of a file."""

    text: str = ""
    kind: Kind | None = None
    content: bytes = b""


class Entry(BaseModel):
    """What was logged under one name at one step."""

    name: str
    step: int | None = None  # None for what belongs to the whole run
    items: list[Item] = []
    columns: list[str] = []
    rows: list[list[Item]] = []
    left_out: int = 0  # of its items or rows
    curve: list[tuple[float, float]] = []  # the finder's loss at each learning rate
    suggested: float | None = None
    logged_after: int = 0  # that many rows of metrics.csv

    @property
    def size(self) -> int:
        parts = (*self.items, *(it for row in self.rows for it in row))
        return sum(len(it.text) + len(it.content) for it in parts)
