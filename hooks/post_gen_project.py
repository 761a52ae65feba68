"""Hand cookiecutter's answers to assemble.py. They arrive as JSON, so any text stays text."""

import json
import runpy
from pathlib import Path

ROOT = Path(json.loads(r""" {{ template_root | jsonify }} """))
ANSWERS = json.loads(r""" {{ cookiecutter | jsonify }} """)

runpy.run_path(str(ROOT / "hooks" / "assemble.py"))["assemble"](ROOT, Path.cwd(), ANSWERS)
