"""Whole programs on a real GPU."""

import sys

import gpu_programs
import pytest
import torch
from support import linux_only, run

pytestmark = [
    linux_only,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA or ROCm"),
]


@pytest.mark.parametrize("name", gpu_programs.PROGRAMS)
def test_a_program_prints_what_it_does_with_torch_even_through_a_kill(name, tmp_path):
    program = [sys.executable, gpu_programs.__file__, name, "cuda"]
    stock = run(program).stdout
    assert stock
    under_run = [sys.executable, "-m", "sturdyloader", "run", "--", *program]
    assert run(under_run).stdout == stock, "undisturbed"
    assert run([*under_run, tmp_path]).stdout == stock
