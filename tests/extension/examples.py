"""Extracts the Python files that docs/extending.md shows."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PAGE_TEXT = (REPOSITORY / "docs/extending.md").read_text()
PYTHON_BLOCKS = re.findall(r"```python\n(.*?)```", PAGE_TEXT, re.DOTALL)


def extract_example(file_name):
    return "\n\n".join(block for block in PYTHON_BLOCKS if block.startswith(f"# {file_name}\n"))
