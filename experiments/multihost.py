"""One fit across several processes, each with only its own rows, and its hypergradient.

On this machine:  python experiments/multihost.py --processes 2
On each host:     python experiments/multihost.py --processes N --id I --coordinator HOST:PORT

With --checkpoint, a run that was stopped goes on where it was, on any number of processes. If one
process dies, the others end with an error within 30 seconds.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather
from jax.sharding import Mesh

import jaxsvm
from jaxsvm import kernels

FEATURES = 8
HELD_OUT = 5  # every fifth row
PATIENCE = 10  # seconds of silence after which a process counts as dead


def generated(first: int, last: int) -> np.ndarray:
    """These rows of an endless table, whose last column tells a noisy ball from its outside."""
    columns = FEATURES + 1
    stream = np.random.Generator(np.random.PCG64(0).advance(first * columns))
    table = stream.uniform(-1, 1, (last - first, columns))
    table[:, -1] = np.sign((table[:, :-1] ** 2).sum(1) + table[:, -1] / 2 - FEATURES / 3)
    return table


def loss_and_objective(
    gamma: jax.Array, C: jax.Array, data: tuple[Any, ...], **options: Any
) -> tuple[jax.Array, jax.Array]:
    """The mean logistic loss on the held-out rows, and the dual objective."""
    X, y, init, training, held_out = data
    machine = jaxsvm.fit_svc(
        kernels.RBF(gamma), X, y, C=C, sample_weight=training, init=init, **options
    )
    losses = optax.losses.sigmoid_binary_cross_entropy(machine.decision_function(X), y > 0)
    return (held_out * losses).sum() / held_out.sum(), machine.dual_objective


def work(arguments: argparse.Namespace) -> None:
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        arguments.coordinator,
        arguments.processes,
        arguments.id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=arguments.coordinator,
        heartbeat_timeout_seconds=PATIENCE,
        shutdown_timeout_seconds=2 * PATIENCE,
    )
    mesh, leads = Mesh(jax.devices(), ("rows",)), arguments.id == 0
    stored = np.load(arguments.data, mmap_mode="r") if arguments.data else None
    n = arguments.rows if stored is None else len(stored)
    first, last = (n * k // arguments.processes for k in (arguments.id, arguments.id + 1))
    table = generated(first, last) if stored is None else stored[first:last]

    # Only the first process touches the checkpoint, so the hosts need no common folder.
    path = arguments.checkpoint
    saved, fault = load(path, n) if leads and path else (np.zeros(n), "")
    # All must come to the same verdict, or some would be left waiting.
    if broadcast_one_to_all(np.array(len(fault))):
        sys.exit(fault or 1)
    if not 0 < process_allgather((table[:, -1] > 0).sum()).sum() < n:
        sys.exit("There is only one class. Labels above 0 are one, and the rest the other.")
    if saved.any():
        print(f"Resuming with {np.count_nonzero(saved)} support vectors", flush=True)
    own = table[:, :-1], table[:, -1], broadcast_one_to_all(saved)[first:last]
    held = np.arange(first, last) % HELD_OUT == 0
    X, y, coef, held, weights = jaxsvm.shard_rows(mesh, *own, held)
    training, real = weights * ~held, process_allgather(weights, tiled=True) > 0

    options = dict(tol=arguments.tol, mesh=mesh)
    fit = partial(jaxsvm.fit_svc, kernels.RBF(arguments.gamma), X, y, C=arguments.C, **options)
    while True:
        machine = fit(sample_weight=training, max_steps=arguments.steps, init=coef)
        if not machine.converged and machine.steps < arguments.steps:
            sys.exit(f"The fit ended as {jaxsvm.Status(int(machine.status)).name}.")
        coef = machine.dual_coef
        whole = process_allgather(coef, tiled=True)[real]
        if leads:
            if path:
                save(path, whole)
            print(f"{machine.steps} more steps, gap {machine.gap:.3g}", flush=True)
        if machine.converged:
            break

    both = jax.value_and_grad(partial(loss_and_objective, **options), (0, 1), has_aux=True)
    data = X, y, coef, training, weights * held
    (loss, objective), slopes = jax.device_get(jax.jit(both)(arguments.gamma, arguments.C, data))
    if leads:
        results = dict(objective=objective, loss=loss, d_gamma=slopes[0], d_C=slopes[1])
        print(json.dumps(jax.tree.map(float, results)))


def load(path: Path, n: int) -> tuple[np.ndarray, str]:
    """The saved coefficients in float64, as every process expects them, and what is wrong."""
    try:
        coef = np.asarray(np.load(path), float) if path.exists() else np.zeros(n)
    except Exception as error:
        return np.zeros(n), f"{path} cannot be read as a checkpoint: {error}"
    return coef, "" if coef.shape == (n,) else f"{path} has shape {coef.shape}, not {(n,)}."


def save(path: Path, coef: np.ndarray) -> None:
    """Whole or not at all."""
    draft = path.with_name(f"{path.name}.draft")
    with open(draft, "wb") as file:
        np.save(file, coef)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def launch(processes: int) -> None:
    """The local processes stand in for hosts, on the CPU so that they do not share a GPU."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        coordinator = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", coordinator, "--id"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    started = [subprocess.Popen([*command, str(k)], env=environment) for k in range(processes)]
    print("Started", *(process.pid for process in started), flush=True)
    if any(codes := [process.wait() for process in started]):
        sys.exit(f"The processes ended with the codes {codes}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="an address of process 0")
    parser.add_argument("--id", type=int, help="this process's number, from 0")
    parser.add_argument("--data", type=Path, help="a .npy matrix with labels of ±1 at the right")
    parser.add_argument("--rows", type=int, default=20_000, help="to generate without --data")
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from, and to write")
    parser.add_argument("--steps", type=int, default=20_000, help="between checkpoints")
    parser.add_argument("--C", type=float, default=1.0)
    parser.add_argument("--gamma", type=float, default=0.5)
    parser.add_argument("--tol", type=float, default=1e-3)
    arguments = parser.parse_args()
    if (arguments.coordinator is None) != (arguments.id is None):
        parser.error("--coordinator and --id go together")
    if min(arguments.processes, arguments.steps) < 1:
        parser.error("--processes and --steps must be at least 1")
    if arguments.coordinator:
        work(arguments)
    else:
        launch(arguments.processes)


if __name__ == "__main__":
    main()
