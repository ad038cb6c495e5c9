"""`to_onnx`, run by onnxruntime and compared with the estimator on the same float32 rows."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from libsvm import svmutil
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import ClassifierMixin, OutlierMixin, RegressorMixin, clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

import jaxsvm
from jaxsvm import (
    SVC,
    SVDD,
    SVR,
    LinearSVC,
    NuSVC,
    PrimalSVC,
    PrimalSVR,
    QuantileSVR,
    compact,
    to_onnx,
)
from jaxsvm.estimators.auto.columns import Columns
from jaxsvm.kernels import (
    RBF,
    Laplacian,
    Linear,
    Matern,
    Normalized,
    Polynomial,
    PoweredExponential,
    Sigmoid,
    Spectrum,
    Transformed,
)

from reference import blobs

X, TWO = blobs()
FOUR = np.array(["ant", "bee", "çat", "dog"])[np.arange(60) % 4]
Y = np.sin(X[:, 0]) + X[:, 1]
NEW = np.r_[1.5 * blobs(300, seed=1)[0], np.zeros((1, 3))]
GAMMAS = np.array([0.2, 0.5, 1.0])
METHODS = dict(prediction="predict", decision="decision_function", probabilities="predict_proba")


def run(estimator, rows, dtype="float32"):
    model = to_onnx(estimator, dtype=dtype)
    onnx.checker.check_model(model, full_check=True)
    assert [(one.domain, one.version) for one in model.opset_import] == [("", 15)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    found = session.run(None, {"X": np.asarray(rows, dtype)})
    for output, values in zip(model.graph.output, found, strict=True):
        stated = [axis.dim_value for axis in output.type.tensor_type.shape.dim[1:]]
        assert values.shape == (len(rows), *stated)
    return {output.name: values for output, values in zip(model.graph.output, found, strict=True)}


NOTES = pd.DataFrame({"note": [f"a {pet} of {k} years" for k, pet in enumerate(FOUR)]})


def check(estimator, rows=NEW, dtype="float32"):
    """The rows are rounded to `dtype` and widened again, or a scaler would compute in float32."""
    rows = rows.astype(dtype).astype(float)
    found = run(estimator, rows, dtype)
    assert list(found) == [name for name in METHODS if hasattr(estimator, METHODS[name])]
    for name, values in found.items():
        expected = getattr(estimator, METHODS[name])(rows)
        assert values.shape == expected.shape
        assert values.dtype == (object if expected.dtype.kind == "U" else expected.dtype)
        if expected.dtype.kind == "f":
            assert_allclose(values, expected, rtol=1e-14, atol=1e-6 * expected.std())
        else:
            assert_array_equal(values, expected)
    return found


def reloaded(estimator, folder):
    jaxsvm.save(estimator, folder / "model.npz")
    return jaxsvm.load(folder / "model.npz")


@pytest.mark.parametrize(
    "kernel",
    [
        Linear(),
        Polynomial(3, 0.3, -0.1),
        Polynomial(0) + RBF(),
        Polynomial(2, GAMMAS),
        Sigmoid(0.01, 0.1),
        RBF(GAMMAS),
        Laplacian(0.3),
        Laplacian(GAMMAS),
        RBF([0.2, 0.5, 1.0]) * PoweredExponential((0.1, 0.2), 1, [[1, 0], [0, 1], [1, 1]]),
        *(Matern(GAMMAS, nu) for nu in (0.5, 1.5, 2.5, np.inf)),
        PoweredExponential(0.5, 0.7),
        PoweredExponential(GAMMAS[:2], 1.3, np.arange(6.0).reshape(3, 2) / 5),
        0.3 * RBF(0.5) + Linear() * Laplacian(0.2),
        Normalized(Linear()) + Linear(),
        Normalized(2 * Polynomial(2, 0.5, 1.0) + Matern()),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
@pytest.mark.filterwarnings("ignore:.*definite")
def test_each_kernel_and_its_diagonal(kernel):
    check(SVC(kernel=kernel, decision_function_shape="ovo").fit(X, FOUR))
    check(SVDD(kernel=kernel).fit(X))


@pytest.mark.parametrize("probability", [False, True])
@pytest.mark.parametrize("shape", ["ovr", "ovo"])
@pytest.mark.parametrize("absent", [[], ["ant"], ["bee", "dog"]])
def test_votes_and_probabilities(probability, shape, absent):
    options = dict(probability=probability, decision_function_shape=shape)
    for model in SVC(C=10, **options), NuSVC(kernel="linear", nu=0.95, **options):
        check(model.fit(X, FOUR, sample_weight=1.0 * ~np.isin(FOUR, absent)))


def test_ties_are_broken_as_the_estimator_breaks_them():
    first, best = (check(SVC(C=10, break_ties=one).fit(X, FOUR)) for one in (False, True))
    assert (first["prediction"] != best["prediction"]).any()
    for model in SVC(kernel="linear", C=0.25), LinearSVC(fit_intercept=False):
        assert check(model.fit([[-1], [1]], [0, 1]), np.zeros((1, 1)))["decision"] == 0


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64, np.float32, float, str])
def test_labels_keep_their_type(dtype):
    check(SVC(probability=True).fit(X, TWO.astype(dtype)))


def test_labels_in_another_byte_order_are_converted_and_dates_are_refused():
    model = SVC().fit(X, TWO.astype(">i4"))
    assert_array_equal(run(model, X)["prediction"], model.predict(X))
    with pytest.raises(ValueError, match="datetime64"):
        to_onnx(SVC().fit(X, TWO.astype(int).astype("datetime64[D]")))


class Median(jaxsvm.Formulation):
    def dual(self, X, y, weights):
        return dict(linear=1 if y is None else y - 0.5, lower=-weights, upper=weights, total=1.0)


class MedianSVR(RegressorMixin, jaxsvm.FormulationEstimator):
    formulation = Median


class MedianSVC(ClassifierMixin, jaxsvm.FormulationEstimator):
    formulation = Median


class Detector(OutlierMixin, jaxsvm.FormulationEstimator):
    formulation = Median


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (NuSVC(), TWO),
        (SVR(), Y),
        (SVR(epsilon=100), Y),
        (SVR(kernel="linear"), Y),
        (jaxsvm.NuSVR(), Y),
        (QuantileSVR(), Y),
        (QuantileSVR(quantile=[0.3]), Y),
        (QuantileSVR(quantile=[0.5, 0.55, 0.45], C=10), Y),
        (QuantileSVR(quantile=[0.9, 0.1], kernel="linear"), Y),
        (jaxsvm.OneClassSVM(), None),
        (MedianSVR(), Y),
        (MedianSVC(), TWO),
        (Detector(), None),
        (LinearSVC(), TWO),
        (LinearSVC(class_weight={"bee": 0}), FOUR),
        (jaxsvm.LinearSVR(fit_intercept=False), Y),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_estimator_whole_compact_and_loaded(model, y, tmp_path):
    check(model.fit(X + 5, y), NEW + 5)
    for same in model, compact(model):
        assert to_onnx(same) == to_onnx(reloaded(same, tmp_path)) == to_onnx(model)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (SVC(C=1e4, probability=True), FOUR),
        (SVC(kernel="linear", C=1e-3), FOUR),
        (SVR(C=1e7, epsilon=1e3), 1e5 * Y),
        (jaxsvm.OneClassSVM(), None),
        (SVDD(kernel="linear", tol=1e3), None),
        (LinearSVC(C=1e4), FOUR),
    ],
    ids=lambda value: type(value).__name__,
)
def test_raw_columns_around_a_million(model, y):
    """Here the estimator also gets the rows as a user has them, before they are rounded."""
    rows, new = 1e6 + 2e3 * X, 1e6 + 2e3 * NEW
    for name, values in check(model.fit(rows, y), new).items():
        expected = getattr(model, METHODS[name])(new)
        if expected.dtype.kind == "f":
            assert_allclose(values, expected, rtol=0, atol=1e-3 * expected.std())
        else:
            assert_array_equal(values, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (PrimalSVC(), FOUR),
        (PrimalSVC(class_weight={"bee": 0}), FOUR),
        (PrimalSVC(kernel="rbf", n_components=20), TWO),
        (PrimalSVR(kernel=2 * RBF(GAMMAS), feature_map="fourier", n_components=20), Y),
    ],
)
def test_primal_estimators_and_their_feature_maps(model, y, tmp_path):
    check(model.set_params(max_iter=3, tol=None).fit(X + 1000, y), NEW + 1000)
    assert to_onnx(reloaded(compact(model), tmp_path)) == to_onnx(model)


@pytest.mark.parametrize(
    "steps",
    [
        [StandardScaler()],
        [StandardScaler(with_mean=False)],
        [StandardScaler(with_std=False), "passthrough", MaxAbsScaler()],
        [MaxAbsScaler(**dict.fromkeys(MaxAbsScaler().get_params().keys() & {"clip"}, True))],
        [MinMaxScaler()],
        [MinMaxScaler((-1, 2), clip=True)],
        [RobustScaler()],
        [make_pipeline(RobustScaler(with_centering=False), RobustScaler(with_scaling=False))],
    ],
)
def test_scalers(steps):
    check(make_pipeline(*steps, SVC()).fit(X * [1, 10, 100] + 5, TWO), NEW * [1, 10, 100] + 5)


@pytest.mark.slow
def test_searches_and_a_learned_kernel(tmp_path):
    search = jaxsvm.GradientSearchCV(SVR(kernel=RBF(GAMMAS) + 0.5 * Linear()), cv=2).fit(X, Y)
    check(search)
    assert to_onnx(reloaded(compact(search), tmp_path)) == to_onnx(search)
    check(GridSearchCV(make_pipeline(StandardScaler(), SVR()), {"svr__C": [1, 2]}, cv=2).fit(X, Y))
    check(make_pipeline(StandardScaler(), jaxsvm.GradientSearchCV(SVC(), cv=2)).fit(X, TWO))


def table(n, seed):
    """Skewed, coded, two-valued, constant and empty columns, and times, some with gaps."""
    random = np.random.default_rng(seed)
    a, b, c = random.normal(size=(3, n))
    codes, times = random.choice([0.1, 0.7, 1000.3], n), 1.7e9 + 1e4 * c
    rows = np.c_[np.exp(3 * a), codes, 0.1 + 0.2 * (b > 0), np.ones(n), np.full(n, np.nan), times]
    rows[::7, 0] = rows[::9, 1] = np.nan
    return rows, a + (codes == 0.7) + c


def test_the_features_of_a_table():
    (rows, y), new = table(100, 0), table(200, 1)[0]
    new[::5, 2], new[::3, 1], new[::2, 4] = np.nan, 0.5, 1
    model = make_pipeline(Columns(), SVR(gamma=0.1))
    check(model.fit(rows, y), np.r_[rows, new], "float64")
    assert np.isnan(run(model, np.r_[new[:1, :5].ravel(), np.inf][None], "float64")["prediction"])
    assert set(model[0].kinds_) == {"value", "rank", "ramp", "missing"}
    check(model.fit(rows[:, 3:5], y), new[:, 3:5])


@pytest.mark.parametrize("kind", [jaxsvm.AutoSVC, jaxsvm.AutoSVR])
def test_a_table_with_categories_has_an_input_for_each_column(kind):
    random = np.random.default_rng(0)
    seconds = 1.6e9 + 1800.0 * random.integers(40_000, size=400)
    seconds[::17] = np.nan
    feed = {
        "shop": random.choice([*(f"s{k}" for k in range(45)), ""], 400).astype(object),
        "when": seconds,
        "floor area": np.float32(random.normal(size=400)),
        "id": np.arange(400).astype(str).astype(object) + "-x",
        "rooms": random.choice(["1", "2", "3"], 400).astype(object),
    }
    feed["shop"][-1] = "unknown"
    when = pd.to_datetime(seconds, unit="s", utc=True).tz_convert("Europe/London")
    table = pd.DataFrame(feed).assign(when=when, shop=[name or None for name in feed["shop"]])
    table["rooms"] = table.rooms.astype(int).astype("category")
    target = (feed["floor area"] + (when.hour > 11) + (table.rooms == 2) - 1.5).clip(lower=0)
    model = jaxsvm.AutoSVR() if kind is jaxsvm.AutoSVR else kind(scoring="balanced_accuracy")
    model.fit(table[:200], target[:200] if kind is jaxsvm.AutoSVR else target[:200] > 0)
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    assert [one.name for one in session.get_inputs()] == list(table)
    for output, found in zip(session.get_outputs(), session.run(None, feed), strict=True):
        assert_allclose(found, getattr(model, METHODS[output.name])(table), atol=1e-6)


@pytest.mark.slow
def test_auto_estimators(tmp_path):
    (rows, y), new = table(80, 0), table(200, 1)[0]
    check(model := jaxsvm.AutoSVR().fit(rows, y), new, "float64")
    assert to_onnx(reloaded(model, tmp_path), dtype="float64") == to_onnx(model, dtype="float64")
    model = jaxsvm.AutoSVC(probability=True).fit(rows[:, :5], np.digitize(y, [0, 1]))
    check(compact(model), new[:, :5])


@pytest.mark.parametrize("kernel", [RBF(0.5), Matern(0.5, 0.5), Laplacian(0.5) + RBF(0.5)])
def test_rows_far_from_the_origin_and_from_each_other(kernel):
    """No origin suits all these clusters. The rows are also predicted, at a distance of 0."""
    rows = np.c_[X, 1e9 * (np.arange(60) % 3)].astype(np.float32).astype(float)
    check(SVR(kernel=kernel, C=100).fit(rows, Y), np.r_[rows, rows + np.array([0.3, 0, 0, 0])])


@pytest.mark.parametrize("kernel", [RBF(1e-13), 0.3 * Matern(1e-13, 2.5)])
def test_a_huge_cost_with_a_nearly_flat_kernel(kernel):
    check(SVC(kernel=kernel, C=1e13).fit(X, TWO))


def test_one_feature_one_row_no_rows_and_nan():
    model = SVC(kernel=Laplacian() + RBF(), probability=True).fit(X[:, :1], FOUR)
    check(model, NEW[:1, :1])
    assert len(run(model, NEW[:0, :1])["prediction"]) == 0
    assert np.isnan(run(model, [[np.nan]])["probabilities"]).all()


def test_the_model_grows_with_the_classes_and_not_with_their_pairs():
    model = SVC().fit(X, np.arange(60) % 30)
    check(model)
    assert to_onnx(model).ByteSize() < 8 * len(model.support_) * len(model.intercept_) / 4


def test_sparse_rows_are_made_dense_or_refused():
    def padded(rows, width):
        return sparse.hstack([sparse.csr_array(rows), sparse.csr_array((len(rows), width))], "csr")

    for model in SVC(gamma=0.5), SVC(kernel="linear"), LinearSVC():
        check(model.fit(padded(X, 2000), FOUR), padded(NEW, 2000).toarray())
    check(model.sparsify(), padded(NEW, 2000).toarray())
    for model in SVC(gamma=0.5), SVC(kernel="linear"):
        with pytest.raises(ValueError, match="limit of 2 GB"):
            to_onnx(model.fit(padded(X, 2**30), FOUR))


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_a_model_from_a_libsvm_file(kernel, tmp_path):
    jaxsvm.write_libsvm(SVC(kernel=kernel).fit(X, np.arange(60) % 3), tmp_path / "model")
    model = jaxsvm.read_libsvm(tmp_path / "model")
    for rows in NEW, NEW[:, :2], np.c_[NEW, NEW / 3]:
        check(model, rows)
    check(make_pipeline(MaxAbsScaler().fit(rows), model), rows)


@pytest.mark.parametrize("probability", [False, True])
@pytest.mark.parametrize("y", [TWO, np.arange(60) * 3 % 5], ids=["two", "five"])
def test_a_libsvm_model_keeps_its_ties_and_its_probabilities(y, probability, tmp_path):
    theirs = svmutil.svm_train(y, X, f"-q -c 10 -b {probability:d}")
    svmutil.svm_save_model(str(tmp_path / "model"), theirs)
    check(model := jaxsvm.read_libsvm(tmp_path / "model"))
    assert len(run(model, NEW[:0])["prediction"]) == 0
    assert np.isnan(run(model, [[np.nan]])["decision"]).all()


@pytest.mark.parametrize("labels", ["1 2", "2 1", "1 2 3", "2 3 1", "3 2 1"])
def test_a_value_of_zero_in_a_libsvm_model(labels, tmp_path):
    k = len(labels.split())
    (tmp_path / "model").write_text(
        f"svm_type c_svc\nkernel_type linear\nnr_class {k}\ntotal_sv 0\nlabel {labels}\n"
        f"rho{' 0' * (k * (k - 1) // 2)}\nnr_sv{' 0' * k}\nSV\n"
    )
    assert run(jaxsvm.read_libsvm(tmp_path / "model"), [[1]])["prediction"] == int(labels[-1])


def test_dates_that_float32_would_blur_are_refused_and_years_are_not():
    seconds = np.arange(60) * 30
    table = pd.DataFrame({"when": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s")})
    pipeline = make_pipeline(Columns(), SVC()).fit(table, seconds > 900)
    with pytest.raises(ValueError, match=r"'when' varies too little.*dtype=.float64."):
        to_onnx(pipeline)
    years = 2020.0 + np.arange(60)[:, None] % 2
    check(pipeline.fit(years, seconds % 60), years)


def ten_minutes(n, seed):
    """Rows with a time in seconds since 1970, and a target that depends on it."""
    noise, time = np.random.default_rng(seed).uniform(-1, 1, (2, n))
    return np.c_[300 * noise, 1.7e9 + 300 * time], time + noise / 3


@pytest.mark.parametrize("scalers", [[], [StandardScaler()], [RobustScaler(), MinMaxScaler()]])
@pytest.mark.parametrize(
    "model",
    [
        SVC(gamma=1e-5, C=1e5),
        SVC(kernel="linear"),
        SVR(kernel="linear"),
        LinearSVC(),
        jaxsvm.LinearSVR(tol=0.1),
        jaxsvm.OneClassSVM(gamma=1e-5),
        pytest.param(PrimalSVR(max_iter=20, tol=None), marks=pytest.mark.slow),
        pytest.param(PrimalSVC(kernel=RBF(1e-5), max_iter=20, tol=None), marks=pytest.mark.slow),
        pytest.param(
            PrimalSVC(kernel="rbf", gamma=1e-5, feature_map="fourier", max_iter=20, tol=None),
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_epoch_seconds_need_float64(model, scalers):
    (rows, y), new = ten_minutes(60, 0), ten_minutes(200, 1)[0]
    y = y > 0 if is_classifier(model) else y
    pipeline = clone(make_pipeline(*scalers, model))
    for fitted in pipeline.fit(rows, y), compact(pipeline):
        with pytest.raises(ValueError, match=r"'x1' varies too little.*dtype=.float64."):
            to_onnx(fitted)
    check(pipeline, new, "float64")
    check(pipeline.fit(rows - [0, 1.7e9], y), new - [0, 1.7e9])


def test_only_digits_that_the_model_needs_count():
    start = 1.7e9 + 1e6 * X[:, 0]
    with pytest.raises(ValueError, match="float64"):  # The target is a duration.
        to_onnx(jaxsvm.LinearSVR(tol=0.1).fit(np.c_[start, start + 60 * X[:, 1]], X[:, 1]))
    latitudes = 47.6 + 1e-4 * X[:, :1]
    check(SVC(gamma=0.3).fit(np.c_[X, latitudes], TWO), np.c_[X, latitudes])
    whole = 1e6 + (3 * X).round()
    check(make_pipeline(StandardScaler(), SVC()).fit(whole, TWO), whole)
    with pytest.raises(ValueError, match="dtype must be one of"):
        to_onnx(SVC().fit(X, TWO), dtype="float16")


@pytest.mark.parametrize(
    ("model", "y", "invalid"),
    [
        (SVC(), TWO.astype(np.int32), 2**31 - 1),
        (SVC(), (255 * (TWO > 0)).clip(min=1).astype(np.uint8), 0),
        (SVC(decision_function_shape="ovo"), FOUR, ""),
        (SVC(probability=True), TWO.astype(float), np.nan),
        (make_pipeline(MinMaxScaler(clip=True), SVC(kernel=Laplacian())), FOUR, ""),
        (LinearSVC(), FOUR, ""),
        (jaxsvm.OneClassSVM(), None, 2**63 - 1),
        (SVR(epsilon=100), Y, np.nan),
        (QuantileSVR(quantile=[0.2, 0.8]), Y, np.nan),
    ],
)
def test_a_row_with_nan_or_infinity_gets_no_valid_answer(model, y, invalid):
    rows = np.r_[NEW[:2], [[0, np.nan, 0], [0, 0, np.inf], [0, -np.inf, 0]]]
    found, alone = run(model.fit(X, y), rows), check(model, rows[:2])
    for name, values in found.items():
        assert_array_equal(values[:2], alone[name])
        assert_array_equal(values[2:], invalid if name == "prediction" else np.nan)


def test_a_row_with_nan_stops_a_model_with_boolean_labels():
    with pytest.raises(Exception, match="out of data bounds"):
        run(SVC().fit(X, TWO > 0), [[0, np.nan, 0]])


class Wider(RBF):
    pass


class Rounded(MedianSVR):
    def predict(self, X):
        return super().predict(X).round()


@pytest.mark.parametrize(
    ("model", "rows", "error", "name"),
    [
        (SVC(kernel="precomputed"), X @ X.T, ValueError, "Precomputed"),
        (SVC(kernel=lambda a, b: a @ b.T), X, ValueError, "Python function"),
        (SVC(kernel=Linear() + 2 * Wider()), X, ValueError, "Wider"),
        (SVC(kernel=Spectrum(2)), list(FOUR), ValueError, "Spectrum"),
        (SVC(kernel=RBF()), X[..., None], ValueError, "flat rows"),
        (make_pipeline(Columns(), SVC()), NOTES, ValueError, "'note', which holds free text"),
        (GridSearchCV(SVC(), {"C": [1]}, cv=2, refit=False), X, ValueError, "refit=False"),
        (Rounded(), X, TypeError, "Rounded, which has its own predict"),
        (make_pipeline(PCA(), SVC()), X, TypeError, "PCA"),
        (TransformedTargetRegressor(SVR()), X, TypeError, "TransformedTargetRegressor"),
        (jaxsvm.KernelPCA(), X, TypeError, "KernelPCA"),
        (svm.SVC(), X, TypeError, "SVC from sklearn"),
        pytest.param(
            SVC(kernel=Transformed(RBF(), lambda _, x: x)),
            *(X, ValueError, "Transformed"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_rest_is_refused_by_name(model, rows, error, name):
    model = clone(model).fit(rows, TWO)
    with pytest.raises(error, match=name):
        to_onnx(model)


def test_an_unfitted_estimator_is_refused():
    for model in SVC(), PrimalSVR(), jaxsvm.AutoSVC(), make_pipeline(StandardScaler(), SVR()):
        with pytest.raises(NotFittedError):
            to_onnx(model)
    with pytest.raises(TypeError, match="the class SVC"):
        to_onnx(SVC)


def test_steps_that_were_fitted_on_different_columns_are_refused():
    with pytest.raises(ValueError, match="StandardScaler gives 3 columns, but SVR takes 2"):
        to_onnx(make_pipeline(StandardScaler().fit(X), SVR().fit(X[:, :2], Y)))


@pytest.mark.slow
def test_only_the_call_needs_onnx():
    code = (
        "import sys; sys.modules['onnx'] = None; from jaxsvm import *; "
        "from jaxsvm.io.onnx import to_onnx; to_onnx(SVC())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'jaxsvm[onnx]'" in result.stderr
