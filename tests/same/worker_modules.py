"""Validation that uses what each of Hogwild's workers has kept for itself."""

import time
from functools import partial

import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from scoring_modules import Plain


class AddsUpInValidation(Plain):
    def __init__(self, mix=False):
        super().__init__()
        self.mix, self.trained, self.scored = mix, 0, 0

    def val_dataloader(self):
        return self.train_dataloader()

    def training_step(self, batch, batch_idx):
        self.trained += len(batch[0])
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.scored += len(batch[0])

    def on_validation_epoch_end(self):
        self.log("val/trained", self.total(self.trained))
        self.log("val/scored", self.total(self.scored))
        if self.mix:
            both = self.trained + self.scored
            self.total(both)
        self.scored = 0

    def total(self, own):
        return self.all_gather(torch.tensor(float(own))).sum()


class GathersObjectsInValidation(AddsUpInValidation):
    def room(self):
        return [None] * self.trainer.world_size

    def total(self, own):
        torch.distributed.all_gather_object(ranks := self.room(), own)
        return float(sum(ranks))


class SumsThroughAPartial(AddsUpInValidation):
    add_up = partial(torch.distributed.all_reduce, op=torch.distributed.ReduceOp.SUM)

    def total(self, own):
        self.add_up(total := torch.tensor(float(own)))
        return total


class SumsInItsOwnGroup(AddsUpInValidation):
    def on_fit_start(self):
        self.group = torch.distributed.new_group()

    def total(self, own):
        torch.distributed.all_reduce(total := torch.tensor(float(own)), group=self.group)
        return total


class AveragesByAKeptSize(AddsUpInValidation):
    def on_fit_start(self):
        self.ranks = self.trainer.world_size

    def total(self, own):
        return super().total(own) / self.ranks


class AveragesInValidation(AddsUpInValidation):
    def total(self, own):
        return super().total(own) / self.trainer.world_size


class FirstWorkerIsSlow(AddsUpInValidation):
    def on_train_batch_start(self, batch, batch_idx):
        time.sleep(0 if self.global_rank else 0.05)


class OneWorkerCounts(AddsUpInValidation):
    def training_step(self, batch, batch_idx):
        self.trained += len(batch[0]) if self.global_rank else 0
        return self.loss(batch)

    def on_validation_epoch_end(self):
        self.log("val/trained", self.total(self.trained))


class AveragesItsWeights(Plain):
    def configure_callbacks(self):
        return EMAWeightAveraging(decay=0.9)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))
        self.log("val/least", self.net[0].weight.sum(), reduce_fx="min")
        self.log("val/most", self.net[0].weight.sum(), reduce_fx="max")
