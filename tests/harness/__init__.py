"""The code that tests share: stand-ins for a GPU, exact references, and builders of modules."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA, DOCS, EXAMPLES = ROOT / "tests" / "data", ROOT / "docs", ROOT / "examples"
