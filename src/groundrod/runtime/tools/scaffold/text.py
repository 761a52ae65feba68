"""Fine-tune a Hugging Face model to label the texts in a CSV file, a workbook or a Parquet file."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any
from unicodedata import normalize

import pandas as pd
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ... import Notation, Refusal, Split, Table, packed, unpacked

SAMPLE = Path(__file__).with_suffix(".csv")
TINY_MODEL = Path(__file__).with_name(f"{SAMPLE.stem}_model")  # it has no weights

Batch = dict[str, Any]


class Model(LightningModule):
    """The network is built once the labels are known: from the data, or from a checkpoint."""

    def __init__(
        self,
        name: str | None = None,
        max_length: PositiveInt = 128,
        lr: NonNegativeFloat | None = None,
    ) -> None:
        """`name` is a model on the Hub or a folder. `lr` suits it by default."""
        super().__init__()
        self.save_hyperparameters()
        self.name = str(Path(name).expanduser()) if name and name[0] == "~" else name
        self.lr = lr if lr is not None else 3e-5 if name else 3e-3
        self.max_length, self.class_names = max_length, list[str]()
        self.stage: str | None = None
        is_folder = Path(self.name or TINY_MODEL).is_dir()
        self.origin: dict[str, Any] = {"name": name, "is_folder": is_folder}
        self.missing: str | None = None  # why the source can't be read; a checkpoint may do instead
        try:
            self.read(self.name or str(TINY_MODEL))
        except (OSError, ValueError, TypeError) as error:
            self.missing = (
                f"the name {name!r} is no model with a tokenizer that can be read: {error}"
            )
            if is_folder:
                raise ValueError(self.missing) from None

    def read(self, source: str) -> None:
        self.settings = AutoConfig.from_pretrained(source, trust_remote_code=False)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        words = self.tokenizer.get_vocab()
        if len(words.keys() - {*self.tokenizer.all_special_tokens}) < 3:  # as it is without files
            raise ValueError(
                "it has no tokenizer, so every word would be unknown. "
                "Save the model's own into that folder, with tokenizer.save_pretrained()."
            )
        vocabulary = hashlib.sha256(ascii(sorted(words.items())).encode()).digest()
        self.origin["vocabulary"] = int.from_bytes(vocabulary[:7])
        self.set_padding()
        self.files = packed(self.settings, self.tokenizer)

    def set_padding(self) -> None:
        tokenizer = self.tokenizer
        # GPT-2 has no token of its own for it. XLNet classifies by whichever token comes last.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        by_last = getattr(self.settings, "summary_type", None) == "last"
        tokenizer.padding_side = "left" if by_last else "right"
        for settings in (self.settings, self.settings.get_text_config()):
            settings.pad_token_id = tokenizer.pad_token_id

    def check_new_run(self) -> None:
        if self.missing:
            raise Refusal(self.missing)

    def setup(self, stage: str) -> None:
        self.stage = stage
        if stage == "fit" and not (self.class_names or self.missing):
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            self.build(data.labels, bool(self.name))
            self.require_known_words(data.parts["train"]["text"].tolist()[:1000])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["class_names"], checkpoint["origin"] = self.class_names, self.origin
        checkpoint["tokenizer"] = self.files

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        then, now = checkpoint.get("origin", self.origin), self.origin
        if self.missing and (then["name"] != now["name"] or "tokenizer" not in checkpoint):
            raise Refusal(self.missing)
        if then["name"] != now["name"]:  # it may be a copy, but its weights would not be used
            moved = then["is_folder"] and not Path(then["name"] or TINY_MODEL).expanduser().exists()
            if then["vocabulary"] != now["vocabulary"] or (self.stage == "fit" and not moved):
                raise Refusal(
                    f"model.name can't become {now['name']!r}: the run's weights and words come "
                    f"from {then['name']!r}.",
                    "leaving model.name as it was, or training a new run",
                )
        if "tokenizer" in checkpoint and then["vocabulary"] != now.get("vocabulary"):
            with unpacked(checkpoint["tokenizer"]) as folder:
                self.read(folder)
            self.class_names, self.missing = [], None
        if checkpoint["class_names"] != self.class_names:
            self.build(checkpoint["class_names"], pretrained=False)

    def build(self, labels: list[str], pretrained: bool) -> None:
        self.class_names = labels
        self.settings.id2label = dict(enumerate(labels))
        self.settings.label2id = {label: number for number, label in enumerate(labels)}
        auto: Any = AutoModelForSequenceClassification
        try:
            if pretrained:  # a head for other labels is made anew
                net = auto.from_pretrained(
                    self.name, config=self.settings, ignore_mismatched_sizes=True
                )
            else:
                net = auto.from_config(self.settings)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise Refusal(f"model.name={self.name} gives no classifier of texts: {cause}") from None
        self.net: nn.Module = net.float().train()
        self.max_length = min(self.max_length, *self.length_limits())
        self.example_input_array = self.encode(["a", "b c"], padding="max_length")  # for `export`

    def length_limits(self) -> Iterator[int]:
        yield self.tokenizer.model_max_length
        positions = getattr(self.settings.get_text_config(), "max_position_embeddings", None)
        if positions and positions > 0:  # XLNet says -1 for no limit
            yield positions
            for name, layer in self.net.named_modules():
                padding = getattr(layer, "padding_idx", None)
                if name.endswith(".position_embeddings") and padding is not None:
                    yield positions - padding - 1  # RoBERTa's kin count from above the padding's

    def require_known_words(self, texts: list[str]) -> None:
        ids, tokenizer = self.encode(texts)["input_ids"], self.tokenizer
        source = f"model.name={self.name}" if self.name else "the tiny model, with no model.name,"
        if ids.max() >= getattr(self.settings.get_text_config(), "vocab_size", ids.max() + 1):
            raise Refusal(f"{source} has a tokenizer with more words than its network knows.")
        others = {*tokenizer.all_special_ids} - {tokenizer.unk_token_id}
        words = [it for it in ids.flatten().tolist() if it not in others | {tokenizer.pad_token_id}]
        share = words.count(tokenizer.unk_token_id) / len(words) if words else 1
        problem = f"{source} does not know {share:.0%} of the texts' words."
        if share > 0.9:
            raise Refusal(problem, "a model.name that was trained on their language")
        if share > 0.5:
            warnings.warn(problem, stacklevel=1)

    def encode(self, texts: list[str], padding: str = "longest") -> dict[str, Tensor]:
        texts = [normalize("NFC", text).replace("\r\n", "\n") for text in texts]
        tokens = self.tokenizer(
            texts,
            padding=padding,
            truncation=True,
            max_length=self.max_length,
            return_tensors="pt",
            return_attention_mask=True,
        )
        return {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"]}

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        logits: Tensor = self.net(input_ids=input_ids, attention_mask=attention_mask).logits
        return logits

    def training_step(self, batch: Batch) -> Tensor:
        return self.evaluate(batch, "train")

    def validation_step(self, batch: Batch) -> None:
        self.evaluate(batch, "val")

    def test_step(self, batch: Batch) -> None:
        self.evaluate(batch, "test")

    def evaluate(self, batch: Batch, stage: str) -> Tensor:
        logits, labels = self.predict_step(batch), batch["label"]
        loss = nn.functional.cross_entropy(logits, labels)
        right = (logits.argmax(1) == labels).float().mean()
        metrics = {f"{stage}/loss": loss, f"{stage}/acc": right}
        self.log_dict(metrics, prog_bar=True, batch_size=len(labels))
        return loss

    def predict_step(self, batch: Batch) -> Tensor:
        tokens = self.encode(batch["text"])
        logits: Tensor = self(**{name: each.to(self.device) for name, each in tokens.items()})
        return logits

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Data(LightningDataModule):
    input_suffixes = Table.suffixes

    def __init__(
        self,
        path: Path | None = None,
        text: str = "text",
        label: str = "label",
        held_out: Annotated[float, Field(gt=0, lt=0.5)] = 0.15,
        batch_size: PositiveInt = 16,
        encoding: str | None = None,
        split_by: Sequence[str] = (),
    ) -> None:
        """`held_out` is the share of the rows that validates. As many others test."""
        super().__init__()
        self.path, self.text, self.label = path or SAMPLE, text, label
        self.batch_size, self.split_by, self.notation = batch_size, split_by, Notation(encoding)
        fixed = {"text": text, "label": label, "held_out": held_out, "split_by": sorted(split_by)}
        self.split = Split(held_out, held_out, fixed)
        self.labels: list[str] = []
        self.parts: dict[str, pd.DataFrame] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"labels": self.labels, "split": self.split.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.split.load_state_dict(state_dict.get("split", {}))
        self.labels, self.parts = state_dict["labels"], {}

    def setup(self, stage: str) -> None:
        if stage == "fit":  # the model needs the labels now. Otherwise a checkpoint's come first
            self.prepare()

    def prepare(self) -> None:
        """Read and split the file, and learn its labels unless there are some."""
        if self.parts:
            return
        table = Table.read(self.path, [self.text, self.label, *self.split_by], self.notation)
        if (empty := (table.cells[self.text] == "") | (table.labels(self.label) == "")).any():
            note = f"{empty.sum()} rows of {self.path} lack a text or a label, and are left out."
            warnings.warn(note, stacklevel=1)
        table = table.where(~empty)
        self.labels = self.labels or table.distinct(self.label)
        if len(self.labels) < 2:
            rows = len(table.cells)
            raise Refusal(f"{self.path} has {rows} rows and {len(self.labels)} labels: too few.")
        if (places := table.positions(self.label, self.labels)).min() < 0:
            row = places.idxmin()
            raise Refusal(f"{self.path}, row {row}: the label is none of the run's {self.labels}.")
        keys = table.keys(dict.fromkeys(self.split_by or [self.text], "labels"))
        samples = pd.DataFrame({"text": table.cells[self.text], "label": places})
        sides = self.split.divide(keys, self.path)
        self.parts = {part: samples.iloc[rows] for part, rows in sides.items()}

    def loader(self, part: str) -> DataLoader[Any]:
        self.prepare()
        columns: Any = self.parts[part].to_dict("list")
        return DataLoader(StackDataset(**columns), self.batch_size, shuffle=part == "train")

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader("train")

    def val_dataloader(self) -> DataLoader[Any]:
        return self.loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self.loader("test")

    def read_inputs(self, path: Path) -> Iterator[Batch]:
        """For `predict`. The file needs only the column of the texts."""
        for table in Table.in_parts(path, [self.text], self.notation):
            yield from ({"text": text} for text in table.cells[self.text])
