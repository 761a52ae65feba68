"""Train a language model by steps on text files: a small decoder, or one from Hugging Face."""

import hashlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from ... import Refusal, packed, unpacked

SAMPLE = Path(__file__).with_suffix(".txt")
END = "<|endoftext|>"


class Model(LightningModule):
    def __init__(
        self,
        name: str | None = None,
        context: PositiveInt = 64,
        width: PositiveInt = 64,
        layers: PositiveInt = 2,
        heads: PositiveInt = 4,
        lr: NonNegativeFloat | None = None,
        warmup_steps: NonNegativeInt = 20,
        weight_decay: NonNegativeFloat = 0.1,
        new_tokens: PositiveInt = 40,
        temperature: NonNegativeFloat = 0,
    ) -> None:
        """`name` is a model on the Hub or a folder. Without one, the next four shape a decoder."""
        super().__init__()
        self.save_hyperparameters()
        self.name = str(Path(name).expanduser()) if name and name[0] == "~" else name
        self.context = context
        self.lr = lr if lr is not None else 5e-5 if name else 5e-3
        self.warmup_steps, self.weight_decay = warmup_steps, weight_decay
        self.new_tokens, self.temperature = new_tokens, temperature
        self.example_input_array = torch.arange(context)[None] % 100  # for `export`
        self.missing: str | None = None  # why `name` can't be read; a checkpoint may do instead
        if not self.name:
            shape = {"n_positions": context, "n_embd": width, "n_layer": layers, "n_head": heads}
            shape |= {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
            shape |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
            self.build(byte_tokenizer(), AutoConfig.for_model("gpt2", **shape))
            return
        try:
            self.build(*read(self.name), weights=self.name)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            self.missing = f"model.name={name} is no language model that can be read: {cause}"

    def build(self, tokenizer: Any, settings: Any, weights: str | None = None) -> None:
        if len(tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens}) < 3:
            raise ValueError("it has no tokenizer.")
        most = getattr(settings.get_text_config(), "max_position_embeddings", None) or math.inf
        if self.context > most:
            raise Refusal(f"model.context is {self.context}, but this model takes {most} tokens.")
        auto: Any = AutoModelForCausalLM
        net = auto.from_pretrained(weights) if weights else auto.from_config(settings)
        self.net: Any = net.float().train()
        self.tokenizer, self.files = tokenizer, packed(settings, tokenizer)

    def check_new_run(self) -> None:
        if self.missing:
            raise Refusal(self.missing)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["tokenizer"] = self.files

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.missing:
            with unpacked(checkpoint["tokenizer"]) as folder:
                self.build(*read(folder))
            self.missing = None

    def forward(self, input_ids: Tensor) -> Tensor:
        logits: Tensor = self.net(input_ids=input_ids, use_cache=False).logits
        return logits

    def loss(self, tokens: Tensor) -> Tensor:
        """Each row is full, so this is the mean over tokens however the rows are batched."""
        return nn.functional.cross_entropy(
            self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        )

    def training_step(self, batch: Tensor) -> Tensor:
        self.log("train/loss", loss := self.loss(batch), prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self.log("val/loss", self.loss(batch), prog_bar=True, batch_size=len(batch))

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking and hasattr(self.logger, "log_text"):
            prompts = self.trainer.datamodule.prompts  # type: ignore[attr-defined]
            rows = [[prompt, self.continued(prompt)] for prompt in prompts]
            self.logger.log_text("samples", ["prompt", "continuation"], rows)  # type: ignore[union-attr]

    def predict_step(self, batch: list[str]) -> dict[str, list[str]]:
        return {"prompt": [*batch], "continuation": [*map(self.continued, batch)]}

    def continued(self, prompt: str) -> str:
        end = self.tokenizer.eos_token_id
        tokens = self.tokenizer.encode(prompt, add_special_tokens=False, verbose=False) or [end]
        given = len(tokens)
        for _ in range(self.new_tokens):
            scores = self(torch.tensor([tokens[-self.context :]], device=self.device))[
                0, -1
            ].float()
            if self.temperature:
                scores = scores / self.temperature - torch.empty_like(scores).exponential_().log()
            if (token := int(scores.argmax())) == end:
                break
            tokens.append(token)
        return str(self.tokenizer.decode(tokens[given:]))

    def configure_optimizers(self) -> Any:
        groups: list[dict[str, Any]] = [
            {"params": [it for it in self.parameters() if it.ndim > 1]},
            {"params": [it for it in self.parameters() if it.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, self.lr, (0.9, 0.95), weight_decay=self.weight_decay)
        rate = partial(
            share_of_the_rate, self.warmup_steps, self.trainer.estimated_stepping_batches
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def share_of_the_rate(warmup: int, steps: float, step: int) -> float:
    """It rises in a line, and then falls along a cosine to a tenth."""
    if step < warmup:
        return (step + 1) / warmup
    return 0.55 + 0.45 * math.cos(math.pi * min(1, (step - warmup) / max(1, steps - warmup)))


def read(source: str) -> tuple[Any, Any]:
    settings = AutoConfig.from_pretrained(source, trust_remote_code=False)
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False), settings


def byte_tokenizer() -> Any:
    """Each byte is a token, so it takes any language and has nothing to learn."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({it: number for number, it in enumerate(letters)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END)


class Rows(Dataset[Tensor]):
    """The tokens of a file, cut into full rows. Every `stride`th of the first ones is held out."""

    def __init__(self, file: Path, context: int, held_out: float, most: int, trains: bool) -> None:
        self.file, self.context, self.trains = file, context, trains
        self.rows = (file.stat().st_size // 4 - 1) // context
        if self.rows < 2:
            raise Refusal(f"the text is too short for two rows of {context} tokens.")
        self.held = max(1, min(most, int(self.rows * held_out)))
        self.stride = self.rows // self.held

    @cached_property
    def tokens(self) -> Any:
        return np.memmap(self.file, np.int32, "r")

    def __len__(self) -> int:
        return self.rows - self.held if self.trains else self.held

    def __getitem__(self, index: int) -> Tensor:
        if self.trains:
            row = index + min(index // (self.stride - 1), self.held)
        else:
            row = (index + 1) * self.stride - 1
        return torch.tensor(self.tokens[row * self.context :][: self.context + 1], dtype=torch.long)


class Data(LightningDataModule):
    input_suffixes = (".txt",)

    def __init__(
        self,
        path: Path | None = None,
        batch_size: PositiveInt = 16,
        held_out: Annotated[float, Field(gt=0, le=0.5)] = 0.05,
        most_held_out: PositiveInt = 512,
        prompts: Sequence[str] = ("",),
        encoding: str = "utf-8-sig",
        cache: Path = Path("data/.tokens"),
    ) -> None:
        """`path` is a text file, or a folder of .txt files."""
        super().__init__()
        self.path, self.cache = (path or SAMPLE).expanduser(), cache
        self.batch_size, self.held_out, self.most_held_out = batch_size, held_out, most_held_out
        self.prompts, self.encoding = prompts, encoding

    def prepare_data(self) -> None:
        assert self.trainer
        if not (self.trainer.predicting or self.trainer.lightning_module.missing):
            self.token_file()

    def token_file(self) -> Path:
        """Tokenize the texts, unless that has been done. They never need to fit in memory."""
        assert self.trainer
        model: Any = self.trainer.lightning_module
        found = sorted(self.path.rglob("*")) if self.path.is_dir() else []
        texts = [it for it in found if it.suffix.lower() == ".txt" and it.name[0] != "."]
        if not (texts := [self.path] if self.path.is_file() else texts):
            raise Refusal(f"data.path={self.path} is neither a file nor a folder with .txt files.")
        marks = [self.encoding, sorted(model.tokenizer.get_vocab().items())]
        for text in texts:
            with text.open("rb") as start:
                marks.append([text.stat().st_size, text.stat().st_mtime_ns, start.read(4096)])
        key = hashlib.sha256(ascii(marks).encode()).hexdigest()[:16]
        if not (file := self.cache / f"{key}.bin").exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            pieces = tqdm(self.tokenized(texts, model.tokenizer), "tokenizing", delay=3)
            with tempfile.TemporaryDirectory(dir=self.cache) as folder:
                with Path(folder, "tokens").open("wb") as out:
                    out.writelines(np.array(it, np.int32).tobytes() for it in pieces)
                Path(folder, "tokens").replace(file)
        return file

    def tokenized(self, texts: list[Path], tokenizer: Any) -> Iterator[list[int]]:
        for text in texts:
            for piece in self.pieces(text):
                yield tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            yield [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def pieces(self, text: Path) -> Iterator[str]:
        try:
            with text.open(encoding=self.encoding) as file:
                while piece := file.read(2**18) + file.readline(2**18):
                    yield piece
        except (UnicodeError, LookupError) as error:
            problem = f"{text} can't be read as {self.encoding}: {error}."
            raise Refusal(problem, "data.encoding=utf-16, cp1252 or whichever it has") from None

    def loader(self, trains: bool) -> DataLoader[Tensor]:
        assert self.trainer
        context: Any = self.trainer.lightning_module.context
        rows = Rows(self.token_file(), context, self.held_out, self.most_held_out, trains)
        whole = trains and len(rows) >= self.batch_size
        return DataLoader(rows, self.batch_size, shuffle=trains, drop_last=whole)

    def train_dataloader(self) -> DataLoader[Tensor]:
        return self.loader(trains=True)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return self.loader(trains=False)

    def predict_dataloader(self) -> DataLoader[str]:
        return DataLoader(self.prompts)  # type: ignore[arg-type]

    def read_inputs(self, path: Path) -> Iterator[str]:
        """For `predict`. Each line is a prompt."""
        return (line for piece in self.pieces(path) for line in piece.splitlines() if line)
