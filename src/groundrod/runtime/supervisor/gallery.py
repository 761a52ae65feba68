"""Keep as much of a run's media as one page can show, spread over its steps."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from ..common.storage.atomic_write import replacing
from ..common.storage.media import Entry

_FILE = TypeAdapter(list[Entry])
_MOST_NAMES, _MOST_STEPS, _MOST_ITEMS = 100, 50, 50
_MOST_BYTES_OF_A_NAME, _MOST_BYTES = 2**23, 2**25


class Gallery:
    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask, self._is_unwritten = mask, False
        self._earlier: set[int] = set()  # the ids of what other launches have logged
        self.by_name: dict[str, list[Entry]] = {}

    def read(self, path: Path, rows: int) -> None:
        """Take in what came before the checkpoint. The rest will be logged again."""
        with suppress(OSError, ValueError):
            for entry in _FILE.validate_json(path.read_bytes()):
                if entry.logged_after <= rows:
                    self.by_name.setdefault(entry.name, []).append(entry)
                    self._earlier.add(id(entry))
            self._is_unwritten = True

    def add(self, entry: Entry) -> None:
        entry.name, entry.columns = self._mask(entry.name), [*map(self._mask, entry.columns)]
        for item in (*entry.items, *(it for row in entry.rows for it in row)):
            item.text = self._mask(item.text)
        if entry.name not in self.by_name and len(self.by_name) >= _MOST_NAMES:
            return
        entries, self._is_unwritten = self.by_name.setdefault(entry.name, []), True
        known = next((it for it in entries if it.step == entry.step), None)
        if known and known.items and entry.items and id(known) not in self._earlier:
            new = [it for it in entry.items if it not in known.items]  # as from a second logger
            is_full = len(known.items) >= _MOST_ITEMS or known.size > _MOST_BYTES_OF_A_NAME / 4
            known.items += [] if is_full else new
            known.left_out += entry.left_out + len(new) * is_full
        else:
            self._earlier.discard(id(known))
            entries[:] = [*(it for it in entries if it is not known), entry]
            entries.sort(key=lambda it: it.step or 0)
        for each in self.by_name.values():
            self._thin(each, min(_MOST_BYTES_OF_A_NAME, _MOST_BYTES // len(self.by_name)))

    def _thin(self, entries: list[Entry], most_bytes: int) -> None:
        """Drop the steps whose neighbours are nearest. The last always stays."""
        while len(entries) > 1 and (
            len(entries) > _MOST_STEPS or sum(it.size for it in entries) > most_bytes
        ):
            steps = [it.step or 0 for it in entries]
            inner = range(1, len(entries) - 1)
            dropped = entries.pop(min(inner, key=lambda n: steps[n + 1] - steps[n - 1], default=0))
            self._earlier.discard(id(dropped))

    def write(self, path: Path) -> None:
        if self._is_unwritten:
            entries = [it for each in self.by_name.values() for it in each]
            with replacing(path) as file:
                file.write(_FILE.dump_json(entries, exclude_defaults=True))
            self._is_unwritten = False
