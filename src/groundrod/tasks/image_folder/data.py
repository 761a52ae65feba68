"""Images are decoded and augmented by loader workers."""

from pathlib import Path
from typing import Annotated, Literal

import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from groundrod.runtime import loader

from ..pictures import SUFFIXES, open_picture
from .layout import find_splits

Sample = tuple[Tensor, int]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as pretrained weights expect
CACHED_PIXELS = 50_000_000  # in each process: about 200 MB


class Pictures(Dataset[Sample]):
    def __init__(self, items: list[tuple[Path, int]], transform: v2.Compose, side: int) -> None:
        self.items, self.transform, self.side = items, transform, side
        self._cache: dict[Path, Image.Image] = {}  # decoding a photo costs more than learning it
        self._room = CACHED_PIXELS

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Sample:
        path, label = self.items[index]
        if (image := self._cache.get(path)) is None:
            image = open_picture(path, self.side)
            if self._room > 0:
                self._cache[path] = image
                self._room -= image.width * image.height
        return self.transform(image), label


class ImageFolderData(LightningDataModule):
    input_suffixes = SUFFIXES

    def __init__(
        self,
        root: str = "photos",
        size: Annotated[int, Field(ge=16)] = 64,
        batch_size: PositiveInt = 16,
        num_workers: Literal["auto"] | NonNegativeInt = "auto",
        val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2,
        flip: bool = True,
    ) -> None:
        super().__init__()
        self.root = Path(root).expanduser()
        self.batch_size, self.num_workers, self.val_fraction = batch_size, num_workers, val_fraction
        self.side = size * 3 // 2  # so that a crop of the decoded image is still sharp
        finish = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        self.plain = v2.Compose([v2.Resize(size), v2.CenterCrop(size), *finish])
        crop = v2.RandomResizedCrop(size, scale=(0.6, 1))
        mirror = v2.RandomHorizontalFlip(0.5 if flip else 0)
        self.augmented = v2.Compose([crop, mirror, v2.ColorJitter(0.2, 0.2), *finish])
        self.class_names: list[str] = []
        self.splits: dict[str, Pictures] = {}

    def setup(self, stage: str) -> None:
        found = find_splits(self.root, self.val_fraction)
        self.class_names = list(found["train"])
        for split, classes in found.items():
            items = [(path, self.class_names.index(c)) for c in classes for path in classes[c]]
            transform = self.augmented if split == "train" else self.plain
            self.splits[split] = Pictures(items, transform, self.side)

    def read_input(self, path: Path) -> Tensor:
        sample: Tensor = self.plain(open_picture(path, self.side))
        return sample

    def describe_data(self) -> dict[str, object]:
        return {name: len(part) for name, part in self.splits.items()}

    def train_dataloader(self) -> DataLoader[Sample]:
        ranks = self.trainer.world_size if self.trainer else 1
        train = self.splits["train"]
        # A last batch of one would break BatchNorm.
        enough = len(train) >= self.batch_size * ranks
        return loader(
            train, self.batch_size, shuffle=True, num_workers=self.num_workers, drop_last=enough
        )

    def val_dataloader(self) -> DataLoader[Sample]:
        return loader(self.splits["val"], self.batch_size, num_workers=self.num_workers)

    def test_dataloader(self) -> list[DataLoader[Sample]]:
        if "test" not in self.splits:
            return []
        return [loader(self.splits["test"], self.batch_size, num_workers=self.num_workers)]
