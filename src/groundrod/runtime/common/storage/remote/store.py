"""The files at a run's URL. Each appears whole, or not at all."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from ...errors import Refusal
from ..atomic_write import partial_of, replacing

_BLOCK = 2**23


def is_url(name: object) -> bool:
    return re.match(r"\w[\w+.-]+:(//|:)", str(name)) is not None


def local_name(url: str) -> str:
    """Return the folder in which this machine keeps the run, unless run.dir names another."""
    url = url.rstrip("/")
    name = re.sub(r"[^\w.-]", "_", url.rpartition("/")[2])[:60]
    return f"runs/remote-{name}-{hashlib.sha256(url.encode()).hexdigest()[:6]}"


class Store:
    def __init__(self, url: str) -> None:
        import fsspec

        if any(it.password or it.query for it in map(urlsplit, url.split("::"))):
            raise Refusal(
                "the URL of a remote run holds a password or a token, which the run would store.",
                "credentials in the environment, such as AWS_ACCESS_KEY_ID, or in fsspec's config",
            )
        self.url = url.rstrip("/")
        try:
            self._fs, self._root = fsspec.core.url_to_fs(self.url, skip_instance_cache=True)
        except ImportError as error:
            raise Refusal(f"{url} needs a further package: {error}", "installing that") from None
        except Exception as error:  # an unknown protocol, or a server that is asked at once
            raise Refusal(f"can't open {url}: {error}") from None
        self._has_objects = self._fs.async_impl  # and no folders, as S3, GCS and Azure

    @contextmanager
    def refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except Exception as error:  # each store's library has kinds of its own
            raise Refusal(
                f"can't {what} {self.url}: {type(error).__name__}: {error}",
                "checking the bucket, and the credentials and the endpoint in the environment",
            ) from None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def files(self, folder: str = "") -> dict[str, str]:
        """Return each file's name, with a text that changes when the file does."""
        self._fs.invalidate_cache()
        found, start = {}, self._path("").lstrip("/")
        for path, info in self._fs.find(self._path(folder).rstrip("/"), detail=True).items():
            name = path.lstrip("/").removeprefix(start)
            inside = not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts
            if inside and info["type"] == "file" and not name.endswith(("/", ".partial")):
                changes = ("size", "ETag", "etag", "mtime", "LastModified", "updated", "created")
                found[name] = str([info.get(it) for it in changes])
        return found

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(self._path(name)))

    def create(self, name: str, content: bytes) -> None:
        """Raise FileExistsError if it is there."""
        self._fs.pipe_file(self._prepared(name), content, mode="create")

    def write(self, name: str, content: bytes) -> None:
        self._write(name, lambda file: file.write(content), lambda: None)

    def upload(self, name: str, source: Path, allow: Callable[[], None]) -> None:
        """`allow` is called between the transfer and the moment at which the file appears."""
        with source.open("rb") as own:
            self._write(name, lambda file: shutil.copyfileobj(own, file, _BLOCK), allow)

    def _prepared(self, name: str) -> str:
        if not self._has_objects:  # where it would make a missing bucket
            self._fs.makedirs(str(PurePosixPath(self._path(name)).parent), exist_ok=True)
        return self._path(name)

    def _write(self, name: str, fill: Callable[[Any], object], allow: Callable[[], None]) -> None:
        path = self._prepared(name)
        if not self._has_objects:
            staged = str(partial_of(PurePosixPath(path)))  # type: ignore[arg-type]
            with self._fs.open(staged, "wb") as file:
                fill(file)
            allow()
            self._fs.mv(staged, path)
            return
        file = self._fs.open(path, "wb", autocommit=False)
        try:
            fill(file)
            file.close()
            allow()
            file.commit()
        except BaseException:
            file.closed = True  # or it would be sent as it is freed
            with suppress(Exception):
                file.discard()
            raise

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._fs.invalidate_cache()
        with self._fs.open(self._path(name), "rb") as source, replacing(target) as file:
            shutil.copyfileobj(source, file, _BLOCK)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
