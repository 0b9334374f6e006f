import re

from support import ROOT, run_python


def test_every_kernel_compiles_for_sm_80_and_sm_90(triton, tmp_path):
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    compiled = run_python(ROOT / "tests/kernels/compile_kernels.py", env=env).split()
    source = (ROOT / "pyg_prefetch/_kernels/device.py").read_text()
    assert compiled == sorted(re.findall(r"^def ([a-z]\w+)", source, re.M))
