"""The descriptions of the parameters that the `fit_*` functions share.

`described` fills them into a docstring, where `$name` stands for an entry: see
`runtime.docstrings`. Each paragraph below is an entry, and its first word is its name.

kernel : Kernel
    The kernel k(a, b) = φ(a)·φ(b).

X : array-like, sparse matrix or pytree of arrays
    The n_samples training rows. The arrays of a pytree share their leading axis. A SciPy sparse
    matrix is accepted outside `jit`.

sample_weight : array-like of shape (n_samples,), default=None
    A factor on each row's loss, which is 1 by default. A weight of 0 removes the row.

tol : float, default=1e-3
    The solver stops once the maximal KKT violation, the machine's `gap`, is at most this.

max_steps : int, default=None
    The limit on SMO steps. The default is a million plus 10,000 per variable of the QP, which
    has one variable per row.

cache_size : float, default=1000
    The working memory in MB. Under `vmap` it applies to each fit of the batch. It is static.

mesh : jax.sharding.Mesh, default=None
    The devices over which to spread the rows. Their number must divide the number of rows,
    which `shard_rows` arranges. Under `vmap`, each fit of the batch may be assigned to one
    device instead.

init : machine or array-like of shape (n_samples,), default=None
    An earlier machine, or its `dual_coef`, to start from. Its hyperparameters, kernel and
    weights may differ. It carries no gradient.
"""

from functools import partial

from jaxsvm.runtime.docstrings import entries_of, fill_docstrings

described = partial(fill_docstrings, entries_of(__doc__))
