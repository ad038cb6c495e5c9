"""Two processes on loopback, through the script that a cluster runs too."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

import multihost
from reference import optimality_gap

ROWS = 701


@contextmanager
def running(checkpoint, steps):
    options = f"--rows {ROWS} --tol 1e-9 --steps {steps} --checkpoint".split()
    command = [sys.executable, multihost.__file__, *options, checkpoint]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen(command, start_new_session=True, **pipes) as launcher:
        try:
            yield launcher
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_death_ends_the_other_process_and_a_restart_reaches_the_optimum(tmp_path, x64):
    checkpoint, table = tmp_path / "coef.npy", multihost.generated(0, ROWS)
    X, y, held = table[:, :-1], table[:, -1], np.arange(ROWS) % multihost.HELD_OUT == 0

    def gap():
        return optimality_gap(rbf_kernel(X, gamma=0.5), y, np.load(checkpoint), 1.0 * ~held)

    with running(checkpoint, steps=1) as launcher:
        victim = int(launcher.stdout.readline().split()[-1])
        assert any("more steps" in line for line in launcher.stdout), launcher.stderr.read()
        os.kill(victim, signal.SIGKILL)
        errors = launcher.communicate(timeout=30)[1]
    assert re.search(r"codes \[-?[1-9]\d*, -9]", errors)
    assert gap() > 0.1

    with running(checkpoint, steps=1000) as launcher:
        printed, errors = launcher.communicate(timeout=900)
    assert launcher.returncode == 0, errors
    assert re.search("Resuming with [1-9]", printed) and gap() < 2e-9

    both = jax.value_and_grad(multihost.loss_and_objective, (0, 1), has_aux=True)
    data = X, y, np.zeros(ROWS), 1.0 * ~held, 1.0 * held
    (loss, objective), slopes = jax.jit(both)(0.5, 1.0, data, tol=1e-9)
    found = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    found = [found[name] for name in ("objective", "loss", "d_gamma", "d_C")]
    assert_allclose(found, [objective, loss, *slopes], rtol=1e-6)


@pytest.mark.slow
def test_a_checkpoint_of_other_rows_ends_every_process_cleanly(tmp_path):
    np.save(tmp_path / "coef.npy", np.ones(5))
    with running(tmp_path / "coef.npy", steps=1) as launcher:
        errors = launcher.communicate(timeout=900)[1]
    assert "has shape (5,), not (701,)" in errors and "codes [1, 1]" in errors


def test_a_checkpoint_is_read_in_float64_or_gets_a_verdict(tmp_path):
    path = tmp_path / "coef.npy"
    np.save(path, np.full(3, 0.25, np.float32))
    coef, fault = multihost.load(path, 3)
    assert coef.dtype == np.float64 and coef.tolist() == [0.25] * 3 and not fault
    for damaged in b"", b"text", path.read_bytes()[:-4]:
        path.write_bytes(damaged)
        assert "cannot be read" in multihost.load(path, 3)[1]


def test_generated_rows_do_not_depend_on_who_loads_them():
    assert_allclose(multihost.generated(3, 7), multihost.generated(0, 9)[3:7])
