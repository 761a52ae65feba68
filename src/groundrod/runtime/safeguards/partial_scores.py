"""Notice a score that each rank has computed from its own rows, and that is no mean over rows."""

import re
from collections.abc import Sequence

from lightning.pytorch import LightningModule

from ..compat.result_collection import Logged
from .alarm import Alarm

# How a number was computed can't be seen, so this goes by its name and by what the hook calls.
_SCORES = re.compile(
    r"(roc|pr)?auc|au?p?ro?c|ap|f\d|fbeta|precision|recall|kappa|mcc|matthews|eer|ece|m?iou|jaccard"
    r"|median|quantile|percentile|std|var|rmse|sqrt|r2|corr(coef)?|(pearson|spearman)r?"
    r"|bleu|fid|perplexity|ppl"
)
_TOTALS = re.compile("max|min|worst|count|sum")  # in a name only, as a mean's code uses them too


def check_score(module: LightningModule, entries: Sequence[Logged], alarm: Alarm) -> None:
    """`entries` are the ranks' values of a name that was logged at an epoch's end."""
    first = entries[0]
    if first.sync_dist or first.reduce != "mean" or len({each.value for each in entries}) == 1:
        return
    name = first.names[0]
    code = getattr(getattr(module, first.hook, None), "__code__", None)
    words = _words(name, *(code.co_names if code else ()))
    if any(map(_SCORES.fullmatch, words)) or any(map(_TOTALS.fullmatch, _words(name))):
        alarm.warn(
            f"partial score in {first.hook}",
            f"{first.hook} computes {name} from each rank's own rows. The run uses the mean of "
            "the ranks' results, which equals one process's only if the value is a mean over rows.",
            "a torchmetrics object, which gathers all rows by itself, or self.log's reduce_fx. If "
            "the ranks' mean is what you want: sync_dist=True",
        )


def _words(*names: str) -> list[str]:
    return re.findall("[a-z0-9]+", " ".join(names).lower())
