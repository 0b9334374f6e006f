"""Sets up .venv on first use, then runs the example or the tests in it.

python run.py example [--dataset Cora --root DIR]
python run.py test [pytest arguments]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "example": ("examples", [ROOT / "examples/node_classification.py"]),
    "test": ("test", ["-m", "pytest"]),
}


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"pyg_prefetch needs Python 3.10 or newer, not {sys.version.split()[0]}")
    extra, command = TASKS[sys.argv[1]]
    done, project = VENV / f"installed-{extra}", (ROOT / "pyproject.toml").read_text()
    if not done.exists() or done.read_text() != project:
        if not PYTHON.exists():
            venv.create(VENV, with_pip=True)
        install = [PYTHON, "-m", "pip", "install", os.environ.get("TORCH", "torch")]
        if status := subprocess.call([*install, "-e", f"{ROOT}[{extra}]"]):
            return status
        done.write_text(project)
    return subprocess.call([PYTHON, *command, *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())
