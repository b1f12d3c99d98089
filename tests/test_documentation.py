"""Runs the examples and the code blocks of the documentation. `make docs` runs the tutorials."""

import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
GALLERY_PAGE = ROOT / "tutorials" / "README.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), GALLERY_PAGE]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("script", sorted(ROOT.glob("tutorials/[0-9]*_*.py")), ids=lambda path: path.stem)
def test_tutorial_is_listed_in_the_gallery_and_the_index(script):
    assert script.name in GALLERY_PAGE.read_text(encoding="utf-8")
    assert script.stem in (ROOT / "docs" / "index.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_code_blocks_run_and_link_targets_exist(page):
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    link_targets = re.findall(r"\]\(([^)#:]+)[)#]", text)
    missing_targets = [target for target in link_targets if not (page.parent / target).exists()]
    assert missing_targets == []


def test_distributed_example_runs_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(ROOT / "examples" / "distributed_fit.py")]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert "3 components on 300,000 rows of D=2: converged" in result.stdout, result.stderr
