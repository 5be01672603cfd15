"""Runs the fuzzer on the loops for older processors, and on both sets under the sanitizers."""

import os
import subprocess
import sys

import pytest

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.mark.slow
def test_baseline_loops(native, python, quick_compiles):
    assert "cases agree" in python("-m", "tests.native.fuzz", "--cases=384", JAXOPS_BASELINE="1")


@pytest.mark.sanitizers
def test_under_sanitizers(unbuilt_copy, python, quick_compiles):
    """`FUZZ_CASES` sets the length of the run."""
    flags = " ".join(["-g1", *SANITIZE])
    options = {"CMAKE_CXX_COMPILER": "g++", "CMAKE_CXX_FLAGS": f"-O1 {flags}"}
    options |= {"SKBUILD_STATE": "editable", "Python_EXECUTABLE": sys.executable}
    configure = ["-S", "jaxops/csrc", "-B", "build", *(f"-D{k}={v}" for k, v in options.items())]
    for arguments in (configure, ["--build", "build", "-t", "_native", "-j", str(os.cpu_count())]):
        subprocess.run(["cmake", *arguments], cwd=unbuilt_copy, check=True)

    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    cases = int(os.environ.get("FUZZ_CASES", 960))
    for baseline, share in enumerate((0.75, 0.25)):
        output = python(
            *("-m", "tests.native.fuzz", f"--cases={int(cases * share)}", f"--seed={baseline + 1}"),
            cwd=unbuilt_copy,
            JAXOPS_BASELINE=str(baseline),
            LD_PRELOAD=" ".join(runtimes),
            # Python keeps memory to the end on purpose; test_stress.py looks for leaks.
            # Recording a stack for each allocation would slow XLA's compiler.
            ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
        )
        print(output)
        assert f"cases agree, on the kernels of {unbuilt_copy}" in output
