"""The settings are declared once, and the docs say what the declaration says."""

import json
import re
from pathlib import Path

from groundrod.runtime.common.config.settings import SETTINGS
from groundrod.runtime.common.config.yaml_reader import read_file

ROOT = Path(__file__).parents[4]


def as_typed(value):
    return value if isinstance(value, str) else json.dumps(value)


def test_reference_in_the_docs_matches_the_declarations():
    rows = [
        f"| `{section}.{name}` | `{as_typed(field.default)}` | {field.description} |"
        for section in ("run", "hogwild", "wandb", "slurm")
        for name, field in SETTINGS[section].model_fields.items()
    ]
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    documented = re.findall(rf"^\| `(?:{'|'.join(SETTINGS)})\..*", page, re.MULTILINE)
    assert documented == rows, "docs/config.md should have these rows:\n" + "\n".join(rows)
    assert len(rows) == sum(len(kind.model_fields) for kind in SETTINGS.values())


def test_base_yaml_holds_only_the_answers_to_the_templates_prompts():
    base = read_file(ROOT / "configs/base.yaml").values
    repeated = {f"{section}.{name}" for section in SETTINGS for name in base.get(section, {})}
    assert repeated == {"wandb.project", "wandb.entity"}
