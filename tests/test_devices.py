import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ["sim-cuda", "sim-xpu"])
def test_device_tests_pass_on_the_simulator(kind, unavailable, capsys, request):
    command = [sys.executable, "-m", "pytest", "-q", f"--device={kind}", Path(__file__).parent]
    if cores := request.config.getoption("--cores"):
        command.append(f"--cores={cores}")
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode == 77:
        unavailable(result.stdout.strip())
    assert result.returncode == 0, result.stdout
    with capsys.disabled():
        print(f" [{kind}: {result.stdout.splitlines()[-1]}] ", end="")
