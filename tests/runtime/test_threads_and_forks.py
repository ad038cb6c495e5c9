"""The package shares a process: it keeps to the caller's thread limits, and works after a fork."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from jaxsvm.runtime import workers
from jaxsvm.runtime.workers import one_blas_thread

thread_limit = workers.thread_limit.__wrapped__  # The real one, which `conftest.py` has replaced.
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has affinity and /proc.")

DATA = """
import os
import numpy as np
y = np.arange(10_000) % 2
X = np.random.default_rng(0).normal(size=(10_000, 4)) + 1.5 * y[:, None]

def in_a_fork(check):
    if (child := os.fork()) == 0:
        import signal, traceback
        signal.alarm(200)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script, *, file=None):
    """Return what the script prints in a new process. Workers can import it only from a file."""
    if file:
        file.write_text(DATA + script)
    command = [sys.executable, "-W", "ignore", *([file] if file else ["-c", DATA + script])]
    return subprocess.run(command, check=True, timeout=400, stdout=subprocess.PIPE).stdout.split()


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(workers, "_cpu_count", lambda affinity: 8)
    monkeypatch.setattr(workers, "thread_limit", thread_limit)


def test_overlapping_threads_leave_blas_as_it_was():
    """The first thread to set the limit is also the first to leave."""
    before = blas_threads()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        try:
            # The limit is raised by a thread that then ends, so that it does not keep the control.
            with ThreadPoolExecutor(1) as setter:
                setter.submit(threadpool_limits, 3).result()
            limits = {first: one_blas_thread(), second: one_blas_thread()}
            for thread, limit in limits.items():
                thread.submit(limit.__enter__).result()
            assert blas_threads() == {1}
            for thread, limit in limits.items():
                thread.submit(limit.__exit__, None, None, None).result()
            assert blas_threads() == {3}
        finally:
            with ThreadPoolExecutor(1) as setter:
                setter.submit(threadpool_limits, min(before)).result()


@pytest.mark.parametrize("limit", [1, 3])
def test_nested_work_uses_as_many_threads_as_the_caller_allows(limit, eight_cores):
    together, seen = threading.Barrier(limit, timeout=60), set()

    def inner(share):
        seen.add(threading.get_ident())
        time.sleep(0.01)  # It gives any further thread the chance to take a share.

    def outer(item):
        if item:
            together.wait()
        with one_blas_thread():
            workers.in_shares(inner, 8, cost=1e9)

    with threadpool_limits(limit):
        workers.side_by_side(outer, range(limit + 1), threads=8)
    assert len(seen) == limit


@on_linux
def test_a_process_that_is_pinned_to_one_core_uses_one_thread():
    affinity = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(affinity)})
        with threadpool_limits(4):
            threads = workers.in_shares(lambda share: threading.get_ident(), 8, cost=1e9)
    finally:
        os.sched_setaffinity(0, affinity)
    assert threads == [threading.get_ident()]


def test_a_caller_gives_up_at_the_deadline_on_work_that_cannot_be_interrupted():
    released = threading.Event()
    with pytest.raises(workers.OutOfTime):
        workers.side_by_side(released.wait, [60, 60], deadline=time.monotonic())
    released.set()


@pytest.mark.slow
def test_a_worker_of_joblib_keeps_to_its_share_of_the_cores():
    script = """
from joblib import Parallel, cpu_count, delayed
from jaxsvm.runtime.workers import cores
for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
    os.environ.pop(name, None)
print(*Parallel(2)([delayed(cores)()]), min(max(cpu_count() // 2, 1), 16))
"""
    found, share = run(script)
    assert found == share


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_fits_and_searches():
    script = """
import threading
from threadpoolctl import threadpool_limits
from jaxsvm import SVC, GradientSearchCV

def fit():
    threading.main_thread().join()
    with threadpool_limits(2):
        print(SVC().fit(X[:1500], y[:1500]).score(X, y) > 0.9)
        search = GradientSearchCV(SVC(), max_evaluations=2, max_time=300)
        print(search.fit(X[:100], y[:100]).score(X, y) > 0.85)

threading.Thread(target=fit).start()
"""
    assert run(script) == [b"True", b"True"]


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    "parent",
    ["import jaxsvm; {}", "{}; import jaxsvm", "{}"],
    ids=["imported before", "imported after", "imported in the child"],
)
def test_the_fork_of_a_process_that_ran_jax_fits_and_predicts(parent):
    own_jax = "import jax.numpy as jnp; jnp.ones(3).sum().item()"
    run(f"""
{parent.format(own_jax)}

def check():
    from sklearn import svm
    from jaxsvm import SVC
    ours, peer = (kind().fit(X[:2500], y[:2500]) for kind in (SVC, svm.SVC))
    np.testing.assert_allclose(ours.decision_function(X), peer.decision_function(X), atol=0.01)

in_a_fork(check)
""")


@pytest.mark.slow
def test_a_search_predicts_in_a_fork_and_says_why_it_cannot_fit_there():
    run("""
import pytest
from jaxsvm import SVC, AutoSVC, GradientSearchCV
search = GradientSearchCV(SVC(), max_evaluations=2).fit(X[:60], y[:60])

def check():
    assert search.score(X, y) > 0.8
    for model in search, AutoSVC():
        with pytest.raises(RuntimeError, match="forked"):
            model.fit(X[:60], y[:60])

in_a_fork(check)
""")


@pytest.mark.slow
def test_the_primal_estimators_predict_in_a_fork():
    run("""
from jaxsvm import PrimalSVC, PrimalSVR
from jaxsvm.kernels import Laplacian, Linear
X, short = X + 1e3, dict(n_components=20, tol=None, max_iter=2)
models = [
    PrimalSVC(**short),
    PrimalSVC(kernel="rbf", **short),
    PrimalSVC(kernel="rbf", feature_map="fourier", **short),
    PrimalSVR(kernel=Laplacian(0.3) + 1e-6 * Linear(), **short),
]
methods = [getattr(m.fit(X[:64], y[:64]), "decision_function", m.predict) for m in models]
expected = [method(X[:300]) for method in methods]

def check():
    np.testing.assert_allclose([method(X[:300]) for method in methods], expected, atol=1e-9)

in_a_fork(check)
""")


@on_linux
@pytest.mark.slow
def test_a_forkserver_worker_keeps_its_compiled_code(tmp_path):
    script = """
import multiprocessing

def compiles(runs_jax_first):
    import jax
    if runs_jax_first:
        jax.numpy.ones(3).sum().item()
    from jaxsvm import SVC
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    SVC().fit(X[:2500], y[:2500])
    return any("compile" in name for name in events)

if __name__ == "__main__":
    import jax
    jax.numpy.ones(3).sum().item()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxsvm.estimators.svc"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        print(*pool.map(compiles, [False, True], chunksize=1))
"""
    assert run(script, file=tmp_path / "script.py") == [b"True", b"True"]
