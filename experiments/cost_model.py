"""Count a fit's rounds, arithmetic and exchanges, and from them estimate a far larger one.

python experiments/cost_model.py
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsvm
from jaxsvm.dual.algorithm import RUNNING, iterate, start
from jaxsvm.dual.problem import Budget
from jaxsvm.dual.traced import gram_of
from jaxsvm.machines.svc import svc_problem

import exchanges
from measure import median, print_header, print_machine, print_row
from multihost import FEATURES, generated

ROWS, TARGET = (12_500, 25_000, 50_000, 100_000, 200_000), 10**7
KERNEL = jaxsvm.kernels.RBF(0.5)

# Assumptions about a GPU, in seconds. None is measured.
ENTRY = 8 / 2e12  # a float32 entry is written and read once, at 2 TB/s
STEP = {"XLA's loop": 50e-6, "the Pallas kernel": 2e-6}
ROUND, ROW = 1e-3, 200 / 2e12  # launches, and passes over each row's few numbers
COLLECTIVE, BYTE = 30e-6, 1 / 25e9


class Work(NamedTuple):
    rounds: float
    steps: float
    entries: float


def counted(n: int) -> Work:
    """The solver is paused after every round, to count the entries that it needed."""
    table = jnp.asarray(generated(0, n))
    problem = svc_problem(KERNEL, table[:, :-1], table[:, -1], jnp.array(1.0), jnp.ones(n))
    gram, budget = gram_of(problem), Budget(jnp.array(1e-3), jnp.int32(2**30))
    step = jax.jit(lambda state: iterate(problem, gram, state, None, budget)[0])
    state, rounds, entries = start(problem, gram, jnp.zeros(n)), 0, 0.0
    while state.status == RUNNING:
        old, state, rounds = state, step(state), rounds + 1
        active, pending = state.decomposition.active, state.decomposition.pending
        if (moved := int((state.coef != old.coef).sum())) > 0:
            entries += moved * int(active.sum())
        elif old.decomposition.unshrinking:
            entries += int((pending != old.decomposition.pending).sum()) * int((~active).sum())
    assert state.status == jaxsvm.Status.CONVERGED
    return Work(rounds, int(state.steps), entries)


def estimate(work: Work, traffic: exchanges.Traffic, devices: int, step: float) -> list[float]:
    """Seconds for the kernel's entries, the pair steps, and the rest of the rounds."""
    exchange = traffic.collectives * COLLECTIVE + traffic.bytes * BYTE
    each_round = ROUND + ROW * TARGET / devices + exchange
    return [work.entries * ENTRY / devices, work.steps * step, work.rounds * each_round]


def print_programs() -> None:
    print_header("Rows × features", "Devices", "MB on each", "Collectives", "kB they deliver")
    cases = [(2**18, 256, k) for k in (1, 2, 4, 8)] + [(2**19, 256, 8)]
    for n, features, devices in cases + [(TARGET, FEATURES, k) for k in (8, 64)]:
        program = exchanges.compiled_fit(n, features, devices, cache_size=4096)
        count, size = exchanges.in_loops(program)
        figures = f"{exchanges.memory(program) / 2**20:,.0f}", str(count), f"{size / 1e3:,.0f}"
        print_row(f"{n:,} × {features}", str(devices), *figures)


def print_overhead(n: int = 50_000) -> None:
    table = generated(0, n)
    print_header("CPU devices on the same cores", f"Seconds for {n:,} rows")
    for devices in 1, 2, 4:
        mesh = jax.make_mesh((devices,), ("rows",)) if devices > 1 else None

        def fit(mesh: jax.sharding.Mesh | None = mesh) -> jax.Array:
            return jaxsvm.fit_svc(KERNEL, table[:, :-1], table[:, -1], mesh=mesh).dual_coef

        fit().block_until_ready()
        print_row(str(devices), f"{median(fit):.2f}")


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    print_machine()
    print_programs()
    print_overhead()

    print_header("Rows", "Rounds", "Pair steps", "Kernel entries")
    works = []
    for n in ROWS:
        works.append(counted(n))
        print_row(
            f"{n:,}", f"{works[-1].rounds:,}", f"{works[-1].steps:,}", f"{works[-1].entries:.2g}"
        )
    powers = np.polyfit(np.log(ROWS), np.log(works), 1)[0]
    large = Work(*(np.array(works[-1]) * (TARGET / ROWS[-1]) ** powers))
    print_row("Power of the rows", *(f"{power:.2f}" for power in powers))
    print_row(f"{TARGET:,}, extrapolated", *(f"{amount:.2g}" for amount in large))

    print_header("GPUs", "Inner loop", "Entries", "Steps", "Rounds", "Estimate")
    for devices in 8, 64:
        traffic = exchanges.in_loops(exchanges.compiled_fit(TARGET, FEATURES, devices))
        for name, step in STEP.items():
            parts = estimate(large, traffic, devices, step)
            print_row(str(devices), name, *(f"{part:,.0f} s" for part in (*parts, sum(parts))))


if __name__ == "__main__":
    main()
