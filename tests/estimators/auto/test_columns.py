"""How the columns of a raw table are read."""

import io
import pickle

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.preprocessing import scale

from jaxsvm.estimators.auto.columns import Columns
from jaxsvm.estimators.auto.dates import calendar

RANDOM = np.random.default_rng(0)
MOMENTS = pd.Timestamp("2011") + pd.to_timedelta(RANDOM.integers(900 * 24, size=60), "h")
AMOUNTS = RANDOM.uniform(-50, 3000, 60).round(2)


def one(values):
    return pd.DataFrame({"a": values})


def features(values):
    return Columns().fit_transform(one(values))


def read_as(values):
    return Columns().fit(one(values)).summary().loc["a", "read as"]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M",
        "%Y%m%dT%H%M%S",
        "%m/%d/%Y %H:%M",
        "%d.%m.%Y %H:%M",
        "%d/%m/%y %H:%M",
        "%d %b %Y %H:%M",
        "%d-%b-%y %H:%M",
        "%d.%m.%y %H:%M",
        "%m-%d-%y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%Y-%m-%d %I:%M %p",
    ],
)
def test_dates_in_text_are_read_as_when_parsed(form):
    texts, parsed = [*MOMENTS.strftime(form), "", "?"], [*MOMENTS, None, None]
    columns = Columns().fit(one(texts))
    assert_array_equal(columns.transform(one(texts)), features(parsed))
    assert_array_equal(columns.transform(one(parsed)), features(parsed))
    assert_array_equal(Columns().fit(one(parsed)).transform(one(texts)), features(parsed))


def test_the_order_of_day_and_month_is_that_of_fit_and_is_never_guessed():
    columns = Columns().fit(one(MOMENTS.strftime("%d/%m/%Y")))
    expected = columns.transform(one([pd.Timestamp("2012-02-01")]))
    assert_array_equal(columns.transform(one(["01/02/2012"])), expected)
    with pytest.raises(ValueError, match=r"'a' holds dates.*cannot be told apart"):
        features(MOMENTS[MOMENTS.day < 13].strftime("%d/%m/%Y"))


def test_the_calendar_agrees_with_pandas():
    moments = pd.date_range("1890", "2110", freq="173h", unit="s")
    parts = calendar(moments.to_numpy().astype(float), np.floor)
    assert_array_equal(parts["hour"], moments.hour)
    assert_array_equal(parts["weekday"], moments.day_of_week)
    assert_array_equal(parts["day of month"], moments.day)
    leap = moments.is_leap_year & (moments.month > 2)
    assert_array_equal(parts["day of year"], moments.day_of_year - leap)


def test_parts_follow_the_local_clock_of_fit():
    zoned = MOMENTS.tz_localize("UTC").tz_convert("America/New_York")
    columns = Columns().fit(one(zoned))
    found, hour = columns.transform(one(zoned)), columns.names_ == "a (hour)"
    assert_allclose(found[:, hour].ravel(), scale(1.0 * zoned.hour), atol=1e-12)
    assert_array_equal(columns.transform(one(zoned.tz_convert("Asia/Tokyo"))), found)
    assert_array_equal(columns.transform(one(zoned.astype(str))), found)


def test_every_kind_of_time_has_a_trend():
    days = pd.to_timedelta(np.arange(40), "D")
    moments = pd.Timestamp("2020") + days
    clock = (pd.Timestamp("2020") + days / 96).time
    kinds = (
        days,
        pd.Series(days.to_pytimedelta(), dtype=object),
        moments.to_period("D"),
        moments.date,
    )
    for values in *kinds, moments.tz_localize("Etc/GMT+5"), clock, [f"{t:%H:%M}" for t in clock]:
        assert_allclose(features(values)[:, 0], scale(np.arange(40.0)))


@pytest.mark.parametrize(
    "write",
    [
        "{}".format,
        "{:,}".format,
        lambda a: f"{a:,}".translate(str.maketrans(",.", ".,")),
        lambda a: f"{'-' * int(a < 0)}${abs(a):,}",
        "{}%".format,
        " {} bhp".format,
    ],
)
def test_numbers_in_text_are_numbers(write):
    texts, numbers = [*map(write, AMOUNTS), "?", " ", "N/A"], np.r_[AMOUNTS, [np.nan] * 3]
    columns = Columns().fit(one(texts))
    assert_array_equal(columns.transform(one(texts)), features(numbers))
    assert_array_equal(columns.transform(one(numbers)), features(numbers))


def test_codes_and_mixed_units_stay_categories():
    assert read_as(["1", "2", "30", "?"] * 9) == "numbers"
    for values in ["011", "12", "13"], ["401.0", "250.00", "V45"], ["5 g", "2 kg"], ["1", "a", "b"]:
        assert read_as(values * 9) == "categories"
    assert (
        read_as([f"id{k}" for k in range(9)])
        == read_as([1.0] * 9)
        == read_as(["a"] * 9)
        == "dropped"
    )


@pytest.mark.parametrize(
    "levels",
    [
        ["011", "012", "X01"],
        ["401.0", "250.00", "V45"],
        ["9007199254740993", "9007199354740993", "none of them"],
        ["True", "False", "maybe", "never"],
    ],
)
def test_a_batch_that_pandas_reads_as_numbers_finds_its_categories(levels):
    columns = Columns().fit(one(levels * 5))
    for batch in levels[:2], [*levels[:2], None]:
        table = pd.read_csv(io.StringIO(one(batch).to_csv()), index_col=0)
        assert not isinstance(table.a[0], str)
        assert_array_equal(columns.transform(table), columns.transform(one(batch)))


def test_booleans_are_0_and_1():
    for dtype in bool, "category", object:
        table = one([True, False] * 3).astype(dtype)
        columns = Columns().fit(table)
        assert_array_equal(columns.transform(one([1, 0] * 3)), columns.transform(table))


@pytest.mark.parametrize(
    ("seen", "later", "message"),
    [
        (MOMENTS, [1.3e12], "held dates"),
        (MOMENTS, ["soon"], "held dates"),
        (MOMENTS.tz_localize("UTC"), MOMENTS, "held times with a time zone"),
        (MOMENTS, MOMENTS.tz_localize("UTC"), "held times without a time zone"),
        (AMOUNTS, ["high"], "held numbers"),
        (AMOUNTS, MOMENTS, "held numbers"),
        (AMOUNTS, [np.inf], "holds infinity"),
        ([f"${a}" for a in abs(AMOUNTS)], ["€5"], "held numbers in"),
        (["yes", "no"] * 3, ["Y", "N"] * 5, "has none of the values"),
        (["01", "1"] * 3, [1], "holds the number 1, which may be"),
    ],
)
def test_a_column_that_has_changed_is_named(seen, later, message):
    with pytest.raises(ValueError, match=f"'a' {message}"):
        Columns().fit(one(seen)).transform(one(later))


def test_cells_that_are_arrays_are_named():
    with pytest.raises(TypeError, match="'a' has cells that hold several values"):
        features(list(np.eye(3)))


@pytest.mark.parametrize("count", [32, 33, 2000])
def test_any_number_of_categories_stay_apart(count):
    found = features([f"c{k}" for k in range(count)] * 2)[:count]
    assert found.shape[1] <= 33 and pdist(found).min() > 0.5 and pdist(found).mean() > 1.7


def test_names_with_words_in_common_are_near_and_lone_values_are_not_stored():
    names = [f"{make} model{k}" for k in range(20) for make in ("Ford", "Fiat")] + [
        "12 Secret Lane"
    ]
    columns = Columns().fit(one(names))
    ford, same, other = columns.transform(one(["Ford new", "FORD newer", "Fiat new"]))
    assert_array_equal(ford, same)
    assert abs(ford - other).max() > 1 and b"secret" not in pickle.dumps(columns).lower()


def test_an_ordered_category_keeps_its_order():
    sizes = pd.Categorical(["S", "XL", "M", "L"] * 3, ["S", "M", "L", "XL"], ordered=True)
    assert_allclose(features(sizes)[:, -1], scale(1.0 * sizes.codes))


def test_tables_of_any_library_are_read_by_name():
    table = pd.DataFrame({"x": AMOUNTS, "when": MOMENTS, "pet": ["cat", "dog", None] * 20})
    table["count"] = pd.array([1, 2, None, 5] * 15, "Int64")
    columns, records = Columns().fit(table), table.to_dict("records")
    expected, arrow = columns.transform(table), pyarrow.Table.from_pandas(table)
    for form in (
        arrow,
        polars.from_arrow(arrow),
        records,
        table.convert_dtypes(dtype_backend="pyarrow"),
    ):
        assert_array_equal(Columns().fit_transform(form), expected)
    assert_array_equal(columns.transform(table.iloc[:, ::-1].assign(extra=1)), expected)
    del records[2]["pet"]
    assert_array_equal(columns.transform(records[2:3]), expected[2:3])
    with pytest.raises(ValueError, match=r"\['pet'\]"):
        columns.transform(table.rename(columns={"pet": "Pet"}))


@pytest.mark.parametrize(
    ("width", "each"), [(32, 10), (33, 6), (64, 6), (65, 2), (128, 2), (129, 1)]
)
def test_a_wide_table_gets_fewer_features(width, each):
    assert Columns().fit_transform(RANDOM.normal(size=(99, width))).shape[1] == each * width


def test_ties_and_rounding_errors_do_not_make_the_features_jump():
    tenths = RANDOM.integers(30, size=(500, 3)) * [1, 0, 1] // [1, 1, 10]
    rows = np.where(RANDOM.random((500, 3)) < 0.5, (tenths + 3) / 10, tenths * 0.1 + 0.1 + 0.2)
    columns = Columns().fit(rows)
    assert 1 not in columns.columns_
    assert_allclose(columns.transform(np.float32(rows)), columns.transform(rows), atol=1e-5)


def test_symbols_are_categories_and_a_zone_may_be_named():
    assert read_as(["$", "$$", "$$$"] * 3) == read_as(["+", "-"] * 3) == "categories"
    assert_array_equal(features(MOMENTS.strftime("%Y-%m-%d %H:%M:%S UTC")), features(MOMENTS))


def test_plural_units_and_thousands_of_euros():
    assert_array_equal(features(["1 day", "2 days", "9 days"]), features([1, 2, 9]))
    assert_array_equal(features(["900 €", "1.250 €", "7.842 €"]), features([900, 1250, 7842]))


def test_a_stray_cell_in_fit_does_not_hide_a_changed_column():
    for seen in [f"{a} kg" for a in AMOUNTS], MOMENTS.strftime("%m/%d/%Y"):
        columns = Columns().fit(one([*seen, "tbd"]))
        columns.transform(one(["tbd"] * 12))
        with pytest.warns(UserWarning, match="'a' holds nothing that reads as in fit"):
            columns.transform(one(["5 lb"] * 12))


def test_may_is_followed_by_jun_and_no_century_is_guessed():
    columns = Columns().fit(one(pd.date_range("2024-05-01", periods=31).strftime("%d %b %Y")))
    expected = columns.transform(one([pd.Timestamp("2024-06-03")]))
    assert_array_equal(columns.transform(one(["03 Jun 2024"])), expected)
    with pytest.raises(ValueError, match="century"):
        features([f"06/15/{year}" for year in range(45, 99)])


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        (["59:30", "1:00:30", "12:00", "2:10:00"], [3570, 3630, 720, 7800]),
        (["12:05 AM", "10:29 am", "12:00 PM", "1:30:10 PM"], [300, 37740, 43200, 48610]),
        (["0 days 12:45:15", "2 days 00:00:00.5", "-1 days +23:00:00"], [45915, 172800.5, -3600]),
    ],
)
def test_clocks_and_durations_in_text_are_seconds(texts, seconds):
    columns = Columns().fit(one(texts * 3))
    assert_allclose(columns.transform(one(texts * 3)), features(seconds * 3))
    assert_allclose(columns.transform(one(texts[-2:-1])), columns.transform(one(seconds[-2:-1])))


def test_text_that_reads_in_two_ways_is_refused():
    with pytest.raises(ValueError, match="'12:30', which may be hours and minutes or minutes"):
        features(["12:30", "1:00:30", "3:10"] * 3)
    with pytest.raises(ValueError, match="day, month and year cannot be told apart"):
        features(MOMENTS.strftime("%y-%m-%d"))
    columns = Columns().fit(one(["1.250", "980,5", "2.300,75", "12"] * 3))
    with pytest.raises(ValueError, match=r"1\.250, whose point may have separated thousands"):
        columns.transform(pd.read_csv(io.StringIO("a\n1.250")))
    assert_array_equal(columns.transform(one([1250.0])), columns.transform(one(["1.250"])))
