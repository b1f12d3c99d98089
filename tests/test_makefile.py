"""The Makefile's checks of its environment."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
OPTIONAL_PACKAGES = ("pandas", "polars", "pyarrow", "sklearn", "zarr")


def test_an_unsupported_python_gets_a_one_line_error(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    command = ["make", "--no-print-directory", "demo", f"PYTHON={sys.executable}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert "needs Python 3.99 or later" in line
    assert not (tmp_path / ".venv").exists()


def test_the_gpu_target_collects_its_tests_without_optional_packages():
    recipe = subprocess.check_output(["make", "--dry-run", "gpu", "GPU_PYTHON=python"], cwd=ROOT, text=True)
    arguments = shlex.split(next(line for line in recipe.splitlines() if "pytest" in line).partition("pytest")[2])
    code = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({OPTIONAL_PACKAGES}))
import benchmarks.gpu
sys.exit(pytest.main({[*arguments, "--collect-only", "-n0", "--disable-plugin-autoload", "-p", "xdist"]}))
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
