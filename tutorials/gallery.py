"""Run every tutorial, and regenerate README.md and the images in this directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

TUTORIAL_DIRECTORY = Path(__file__).parent
ROOT = TUTORIAL_DIRECTORY.parent
INTRODUCTION = """# Tutorials

Each is a percent-format Python file: run it as a script, or open it as a notebook in Jupytext, VS Code or PyCharm.
They work offline, and save their figures in `figures/`.
Number 9 needs scikit-learn, and 12 needs ArviZ. `make gallery` remakes this page.

| Question | Figure |
|---|---|
"""

table_lines = []
(TUTORIAL_DIRECTORY / "pictures").mkdir(exist_ok=True)
scripts = sorted(TUTORIAL_DIRECTORY.glob("[0-9]*_*.py"), key=lambda path: int(path.name.split("_")[0]))
for number, script in enumerate(scripts, 1):
    subprocess.run([sys.executable, script], cwd=ROOT, env=os.environ | {"MPLBACKEND": "Agg"}, check=True)
    question = script.read_text(encoding="utf-8").splitlines()[1].lstrip("# ")
    image = Image.open(ROOT / "figures" / f"{script.stem}.png").convert("RGB")
    if number == 1:
        image.save(ROOT / "docs" / "demo.jpg", quality=92)
    image.thumbnail((560, 560))
    image.quantize(128).save(TUTORIAL_DIRECTORY / "pictures" / f"{script.stem}.png", optimize=True)
    for animation in (ROOT / "figures").glob(f"{script.stem}.gif"):
        shutil.copy(animation, TUTORIAL_DIRECTORY / "pictures")
    table_lines.append(f"| {number}. [{question}]({script.name}) | ![{question}](pictures/{script.stem}.png) |\n")
(TUTORIAL_DIRECTORY / "README.md").write_text(INTRODUCTION + "".join(table_lines), encoding="utf-8")
