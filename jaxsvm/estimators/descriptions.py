"""The descriptions of the parameters and attributes that several estimators share.

Every subclass of `Estimator` has them filled into its docstrings, where `$name` stands for an
entry: see `runtime.docstrings`. Each paragraph below is an entry, and its first word is its name.
A first line that ends in an equals sign only gives the name.

kernel : str, callable or Kernel, default="rbf"
    One of "linear", "poly", "rbf", "sigmoid" and "precomputed", a function of two
    matrices that returns their Gram matrix, or a `Kernel`. A `Kernel` overrides
    `gamma`, `degree` and `coef0`.

degree : int, default=3
    The degree of the "poly" kernel.

gamma : str, float or array-like of shape (n_features,), default="scale"
    The coefficient of the "rbf", "poly" and "sigmoid" kernels. "scale" is 1 /
    (n_features · variance of X), and "auto" is 1 / n_features. For "rbf" it may be one
    number per feature.

coef0 : float, default=0.0
    The constant term of the "poly" and "sigmoid" kernels.

tol : float, default=1e-3
    The solver stops once the maximal KKT violation, `gap_`, is at most this.

shrinking : bool, default=True
    It is accepted as in scikit-learn, and has no effect.

cache_size : float, default=1000
    The working memory in MB.

verbose : bool, default=False
    Whether to show a progress bar.

max_time : float, default=None
    The seconds after which the fit stops where it is, with a warning. A machine with `nu` first
    evaluates its starting point, which on many rows can take a third of a whole fit.

warm_start : bool, default=False
    Whether to start from the last fit. Rows may have been appended since.

mesh : jax.sharding.Mesh, default=None
    The devices of this process over which to spread the rows.

max_iter : int, default=-1
    The limit on the SMO steps of each quadratic program (QP). -1 stands for a million
    plus 10,000 for each of its variables.

probability : bool, default=False
    Whether to calibrate `predict_proba`, which takes five further fits. It uses Platt's
    sigmoids, coupled as by Wu, Lin and Weng.

class_weight : dict or "balanced", default=None
    A factor on each row's weight, by label. "balanced" gives all classes the same total
    weight.

decision_function_shape : {"ovr", "ovo"}, default="ovr"
    Whether `decision_function` gives a score per class ("ovr") or a value per pair of
    classes ("ovo").

break_ties : bool, default=True
    Whether the pairs' decision values decide between classes with equally many votes.

classes_ : ndarray of shape (n_classes,)
    The class labels.

class_weight_ : ndarray of shape (n_classes,)
    The factor on each class's weight, from `class_weight`.

support_ : ndarray of shape (n_SV,)
    The indices of the support vectors among the training rows.

support_vectors_ : ndarray or sparse matrix of shape (n_SV, n_features)
    The support vectors. It is empty if the kernel is precomputed or a function.

kernel_ : Kernel
    The kernel, with gamma resolved to its value.

machine_ : machine
    A property that gives the fitted machine, a pytree whose `decision_function` can be compiled
    and differentiated. After loading it has only the support vectors, unless the rows were kept.

converged_ : bool
    Whether `tol` was met.

status_ : Status
    How the fit ended.

fit_status_ : int
    0 if the fit converged, and 1 otherwise.

shape_fit_ : tuple of int
    The shape of the training X.

n_features_in_ : int
    The number of features seen in `fit`.

feature_names_in_ : ndarray of shape (n_features_in_,)
    Their names, if X had column names that are all strings.

n_support_ : ndarray of shape (1,)
    The number of support vectors.

dual_coef_ : ndarray or sparse matrix of shape (1, n_SV)
    The coefficients β in f(x) = Σ β k(x, support vector) + b.

intercept_ : ndarray of shape (1,)
    The constant b in the decision function.

coef_ : ndarray or sparse matrix of shape (1, n_features)
    The weights w, for the linear kernel only.

gap_ : float
    The maximal KKT violation at the end of the fit.

steps_ : int
    The number of SMO steps.

n_iter_ : int
    The same number, under scikit-learn's name.

free_ : ndarray of shape (n_samples,)
    A mask of the support vectors whose coefficient is strictly inside its bounds.

bounded_ : ndarray of shape (n_samples,)
    A mask of the support vectors whose coefficient is at its bound.

primal_objective_ : float
    The primal objective at the solution.

dual_objective_ : float
    The dual objective, which equals the primal one at the optimum.

X_fit =
X : array-like or sparse matrix of shape (n_samples, n_features)
    The training rows. For a precomputed kernel, X is their (n_samples, n_samples) Gram
    matrix. A `Kernel` may also take strings, or rows with more axes.

sample_weight : array-like of shape (n_samples,), default=None
    The weight of each row, which is 1 by default. A weight of k counts as k copies of
    its row.

X_new =
X : array-like or sparse matrix of shape (n_queries, n_features)
    The rows to evaluate, in the form of the training rows. For a precomputed kernel, X
    is their (n_queries, n_samples) Gram matrix with the training rows.

y_ignored =
y : None, default=None
    It is ignored, and is accepted for scikit-learn's interface.

self : object
    The fitted estimator.

classifier_parameters =
$kernel $degree $gamma $coef0 $tol $shrinking $cache_size $verbose $max_iter $max_time $warm_start
mesh : jax.sharding.Mesh, default=None
    The devices of this process over which to spread the rows, or the pairs of classes.
$probability $class_weight $decision_function_shape $break_ties
random_state : int or RandomState instance, default=None
    The seed that draws the folds of `probability`.

classifier_attributes =
$classes_ $class_weight_ $support_ $support_vectors_
n_support_ : ndarray of shape (n_classes,)
    The number of support vectors in each class.
dual_coef_ : ndarray or sparse matrix of shape (n_classes - 1, n_SV)
    The signed coefficients of the support vectors, laid out as in scikit-learn.
intercept_ : ndarray of shape (n_pairs,)
    The constant b of each pair's decision function.
coef_ : ndarray or sparse matrix of shape (n_pairs, n_features)
    The weights w of each pair, for the linear kernel only.
$kernel_ $machine_ $converged_ $status_ $fit_status_
gap_ : float
    The maximal KKT violation at the end of the fit, over all pairs.
steps_ : int
    The number of SMO steps, summed over the pairs.
n_iter_ : ndarray of shape (n_pairs,)
    The number of SMO steps for each pair.
free_ : ndarray of shape (n_samples,) or (n_pairs, n_samples)
    A mask of the support vectors whose coefficient is strictly inside its bounds.
bounded_ : ndarray of shape (n_samples,) or (n_pairs, n_samples)
    A mask of the support vectors whose coefficient is at its bound.
slack_ : ndarray of shape (n_samples,) or (n_pairs, n_samples)
    The slack max(0, 1 − y f(x)) of each training row.
primal_objective_ : float or ndarray of shape (n_pairs,)
    The primal objective at the solution.
dual_objective_ : float or ndarray of shape (n_pairs,)
    The dual objective, which equals the primal one at the optimum.
margin_ : float or ndarray of shape (n_pairs,)
    The width of the margin in the kernel's feature space, 2 / ‖w‖.
$shape_fit_ $n_features_in_ $feature_names_in_

X_table =
X : table of shape (n_queries, n_features)
    The raw table. Columns with names are found by them, and any others are ignored.

local_parameters =
kernel : str or Kernel, default="rbf"
    One of "linear", "poly", "rbf" and "sigmoid", or a `Kernel` on vectors, which overrides `gamma`,
    `degree` and `coef0`.
$degree $gamma $coef0 $tol
cell_size : int, default=2048
    The distinct rows that each cell's SVM is fitted to. Half are its own, and half lie around it.
    The low-rank model has up to as many landmarks. The time grows about in proportion.
n_jobs : int, default=None
    The cells that joblib fits at once. The default is all cores, in threads, unless
    `joblib.parallel_config` gives another backend. It does not change the model.
max_time : float, default=None
    The seconds for the fit, which then uses as many rows, and as large cells, as there is time for.
random_state : int or RandomState instance, default=0
    The seed that draws the landmarks, and the rows from which the cuts are found.
$verbose

local_attributes =
n_cells_ : int
    The number of cells.
n_samples_used_ : int
    The training rows that the model has seen. Without `max_time` they are all those with weight.
converged_ : bool
    Whether every cell has met `tol`. With `max_time`, some may have had no time to.
support_ : ndarray of shape (n_SV,)
    The indices of the training rows that are support vectors in any cell.
support_vectors_ : ndarray or sparse matrix of shape (n_SV, n_features)
    Those rows.
$kernel_ $shape_fit_ $n_features_in_ $feature_names_in_

auto_max_time =
max_time : float, default=None
    The seconds that `fit` may take. It cuts the learning and the validation short, and uses as
    many rows as there is time for. The last fit gets at least one second.

auto_exact =
exact : bool, default=False
    Whether to fit one exact SVM even past 10,000 distinct rows, as `to_onnx` needs. Its time
    grows as the square of the rows or faster.

auto_cv =
cv : int, splitter or iterable, default=None
    The folds of the validation, as in `GradientSearchCV`. The default is five, of which a
    long table uses as many as it takes to hold out 3,000 rows. For rows in time order, pass
    a `TimeSeriesSplit`.

auto_random_state =
random_state : int or RandomState instance, default=0
    The seed of the batches and the folds.

auto_verbose =
verbose : int, default=0
    Any value but 0 shows progress bars.

columns_ : DataFrame
    For each column, as what it was read or why it was dropped, and its number of features.

auto_best_score_ =
best_score_ : float
    The score on held-out rows, by kernels that were learned without them. It is NaN if there
    were too few rows or too little time.

auto_attributes =
feature_relevances_ : ndarray of shape (n_features_in_,)
    Each column's share of the squared change in the SVM's values when columns are shuffled.
n_samples_used_ : int
    The training rows that the SVM has seen. Without `max_time` they are all those with weight.
baseline_ : float or ndarray of shape (n_classes,)
    The value to which the contributions of `explain` are added.
best_estimator_ : Pipeline
    The step that turns columns into features, and the fitted SVM.
kernel_ : Kernel
    The learned sum of kernels, on the features that `best_estimator_[0].transform(X)` gives.
history_ : list of dict
    The `stage` and the `loss` of each step. A step of the learning also has the kernel's mean
    `power`, and `relevances`: each column's share of the squared distances. The last stage,
    "validation", has `C` and the `score`.
"""

from jaxsvm.runtime.docstrings import entries_of

ENTRIES = entries_of(__doc__)
