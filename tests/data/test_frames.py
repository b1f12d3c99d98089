"""Data frames of every supported library, file-backed arrays, and the propagation of column names."""

import datetime
import decimal
import tracemalloc

import numpy as np
import pytest
import torch

import pyroem
from pyroem.data import arrays
from tests.helpers import assert_same_mixture, make_blobs

pd, pl, pa, zarr, _ = map(pytest.importorskip, ("pandas", "polars", "pyarrow", "zarr", "sklearn"))

X = np.r_[make_blobs(300, [[0, 0, 1], [9, 0, 2], [0, 7, 3]])[0], [[999, 0, 0]]]
COLUMNS = dict(zip("abc", X.T, strict=True))
PERMUTED_COLUMNS = {name: COLUMNS[name] for name in "bca"}


@pytest.fixture(
    params=[pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch], ids=["pandas", "polars", "arrow", "batch"]
)
def make_frame(request):
    return request.param


def test_scoring_matches_columns_by_name(make_frame, tmp_path):
    fit, permuted = pyroem.fit(make_frame(COLUMNS), 3, seed=0), make_frame(PERMUTED_COLUMNS)
    pyroem.save(fit.mixture, tmp_path / "mixture")
    loaded = pyroem.load(tmp_path / "mixture")
    assert fit.columns == loaded.columns == loaded.to(torch.float32).clusters.columns == ("a", "b", "c")
    for scorer in (fit, fit.mixture, loaded):
        for method in ("log_prob", "predict", "responsibilities", "outliers"):
            torch.testing.assert_close(getattr(scorer, method)(permuted), getattr(fit, method)(X))
    torch.testing.assert_close(fit.log_prob([permuted[:100], permuted[100:]]), fit.log_prob(X))
    torch.testing.assert_close(pyroem.nn.Mixture.from_fit(fit)(permuted), fit.log_prob(X))
    torch.testing.assert_close(pyroem.fit(permuted, 3, start=loaded).history[0], fit.log_likelihood)


def test_impute_preserves_the_column_order_of_the_frame(make_frame):
    fit = pyroem.fit(make_frame(COLUMNS), 3, seed=0)
    actual = fit.impute(make_frame({"c": [None, 1.0], "a": [9, None], "b": [0.0, 7.0]}))
    expected = fit.impute([[9, 0, np.nan], [np.nan, 7, 1]])[:, [2, 0, 1]]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("names", "message"), [("abd", r"missing \['c'\], unexpected \['d'\]"), ("ab", r"missing \['c'\]")]
)
def test_mismatched_column_names_raise(make_frame, names, message):
    fit, mismatched = pyroem.fit(make_frame(COLUMNS), 3, seed=0), make_frame(dict(zip(names, X.T, strict=False)))
    for function in (fit.predict, fit.mixture.log_prob, lambda x: pyroem.fit(x, 3, start=fit.mixture)):
        with pytest.raises(ValueError, match=message):
            function(mismatched)


def test_column_names_propagate_to_every_mixture():
    frame, step_mixtures = pd.DataFrame(X, columns=[("x", 1), 7, "é"]), []
    fit = pyroem.fit(frame, 3, callback=lambda step: step_mixtures.append(step.mixture))
    mixtures = (
        step_mixtures[0],
        pyroem.select(frame, range(1, 6), seed=0).best.mixture,
        pyroem.fit(frame, 3, pyroem.OnlineEM(warm_up=100), seed=0).mixture,
        pyroem.bootstrap(frame, fit, 5, seed=0).replicates,
    )
    assert {mixture.columns for mixture in mixtures} == {("('x', 1)", 7, "é")}
    assert pyroem.sklearn.SphericalGaussianMixture(3).fit(pd.DataFrame(COLUMNS)).mixture_.columns == ("a", "b", "c")


def test_mixed_dtypes_and_nulls_are_read_as_floats(make_frame):
    values = (8 * X[:300]).round()
    columns = {
        "integer": [None, *values[1:, 0].astype(int).tolist()],
        "decimal": [decimal.Decimal(value) for value in values[:-1, 1]] + [None],
        "boolean": (values[:, 2] > 16).tolist(),
    }
    actual = pyroem.fit(make_frame(columns), 3, missing="marginalize", seed=0)
    expected = pyroem.fit(np.array(list(columns.values()), float).T, 3, missing="marginalize", seed=0)
    assert_same_mixture(actual.mixture, expected.mixture, 0)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([datetime.date(2020, 1, day) for day in (1, 2, 3)], "'invalid'.*real numbers"),
        ([datetime.datetime(2020, 1, day) for day in (1, 2, 3)], "'invalid'.*dates"),
        ([datetime.timedelta(day) for day in (1, 2, 3)], "'invalid'.*durations"),
        (["1", "2", "3"], "'invalid'.*real numbers"),
        ([[1], [2], [3]], "'invalid'.*real numbers"),
        ([1, 2, 2**53 + 1], "'invalid'.*float64 would round"),
        ([1, 2, -(2**60)], "'invalid'.*float64 would round"),
    ],
)
def test_invalid_column_values_raise(make_frame, column, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pyroem.fit(make_frame({"valid": [0.5, 1.5, 4.0], "invalid": column}), 1)


def test_series_are_accepted_as_rows_and_weights():
    weights = np.arange(len(X)) % 3 + 1
    expected = pyroem.fit(X[:, 0], 2, sample_weight=weights, seed=0)
    for make_series in (pd.Series, pl.Series, pa.array, lambda values: pa.chunked_array([values])):
        actual = pyroem.fit(make_series(X[:, 0]), 2, sample_weight=make_series(weights), seed=0)
        assert_same_mixture(actual.mixture, expected.mixture, 0)


def test_lazy_frame_raises():
    with pytest.raises(TypeError, match="lazy"):
        pyroem.fit(pl.LazyFrame(COLUMNS), 3)


class MinimalArray:
    """Implements only `shape` and `__getitem__`."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __getitem__(self, index):
        return self.values[index].copy()


@pytest.mark.parametrize("container_name", ["zarr", "minimal array", "polars", "pandas with objects"])
def test_large_tables_are_read_in_blocks(container_name, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 2**19)
    x = make_blobs(40_000, 9 * np.eye(2, 50))[0]
    initial_mixture, single_step = pyroem.fit(x, 2, seed=0).mixture, pyroem.EM(1, 0)
    container = {
        "zarr": lambda: zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(1000, 50)),
        "minimal array": lambda: MinimalArray(x),
        "polars": lambda: pl.DataFrame(x),
        "pandas with objects": lambda: pd.DataFrame(x).astype({3: object}),
    }[container_name]()
    block_sizes, original_read = [], arrays.Table.read

    def read_and_record_size(*arguments):
        block = original_read(*arguments)
        block_sizes.append(len(block))
        return block

    monkeypatch.setattr(arrays.Table, "read", read_and_record_size)
    tracemalloc.start()
    actual = pyroem.fit(container, 2, single_step, start=initial_mixture)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(block_sizes) < len(x) / 10
    assert peak_bytes < x.nbytes / 2
    assert_same_mixture(actual.mixture, pyroem.fit(x, 2, single_step, start=initial_mixture).mixture)


@pytest.mark.parametrize("name", ["num_rows", "toarray", "schema"])
def test_pandas_column_is_not_taken_for_an_attribute(name):
    frame = pd.DataFrame(X, columns=[name, "b", "c"]).sample(frac=1, random_state=0)
    assert pyroem.fit(frame, 3, seed=0).columns == (name, "b", "c")


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.from_pandas,
        pa.RecordBatch.from_pandas,
        lambda frame: pa.Table.from_pandas(frame.rename_axis("id")),
        lambda frame: pa.Table.from_pandas(frame.set_index(frame.index.astype(str), append=True)),
        lambda frame: pl.from_arrow(pa.Table.from_pandas(frame)),
    ],
    ids=["table", "batch", "named index", "two levels", "polars"],
)
def test_pandas_index_is_not_a_column(convert):
    frame = pd.DataFrame(COLUMNS).sample(frac=1, random_state=0)
    actual = pyroem.fit(convert(frame), 3, seed=0)
    assert actual.columns == ("a", "b", "c")
    assert_same_mixture(actual.mixture, pyroem.fit(frame, 3, seed=0).mixture, 0)


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_128_bit_integers_are_read_unless_they_would_be_rounded(dtype):
    frame = pl.DataFrame({"a": pl.Series([1, 2, None, 6], dtype=dtype), "b": [True, False, True, False]})
    assert pyroem.fit(frame, 1, missing="marginalize").mixture.means.tolist() == [pytest.approx([3, 0.5], abs=1e-3)]
    assert pyroem.fit(frame["a"].drop_nulls(), 1).mixture.means.item() == 3
    with pytest.raises(ValueError, match="float64 would round"):
        pyroem.fit(pl.Series([1, 2, 2**100], dtype=dtype), 1)


def test_frames_in_a_list_or_stream_are_matched_by_name(make_frame):
    frames = [make_frame(COLUMNS), make_frame(PERMUTED_COLUMNS)]
    single = pyroem.fit(frames[0], 3, seed=0)
    fit = pyroem.fit(frames, 3, batched=True, seed=0)
    assert fit.columns == ("a", "b", "c")
    assert_same_mixture(fit[1].mixture, single.mixture, 1e-4)
    torch.testing.assert_close(fit.log_prob(frames[::-1]), fit.log_prob(np.stack([X, X])))
    assert pyroem.fit([frames, frames[::-1]], 3, batched=True, start=single.mixture).log_likelihood.std() < 1e-9
    torch.testing.assert_close(single.log_prob(frames), single.log_prob(np.r_[X, X]))
    with pytest.raises(ValueError, match=r"x\[1\].*missing \['c'\], unexpected \['d'\]"):
        pyroem.fit([frames[0], make_frame(dict(zip("abd", X.T, strict=True)))], 3, batched=True)


def test_frames_of_unequal_lengths_are_matched_by_name(make_frame):
    fit = pyroem.fit(
        [make_frame(COLUMNS)[:100], make_frame(PERMUTED_COLUMNS)], 3, batched=True, missing="marginalize", seed=0
    )
    assert_same_mixture(fit[1].mixture, pyroem.fit(X, 3, seed=0).mixture, 1e-4)
    frames = [make_frame({"c": [None, 1.0], "a": [9, None], "b": [0.0, 7.0]}), make_frame(PERMUTED_COLUMNS)]
    for method in ("predict", "log_prob", "impute"):
        expected = [getattr(fit[index], method)(frame) for index, frame in enumerate(frames)]
        torch.testing.assert_close(getattr(fit, method)(frames), expected)


def test_impute_of_a_program_matches_columns_by_name(make_frame):
    columns = {name: column[:300] for name, column in COLUMNS.items()}
    model, frame = pyroem.MixtureModel(3), make_frame({"c": [None, 1.0], "a": [9, None], "b": [0.0, 7.0]})
    expected = pyroem.fit(make_frame(columns), model, seed=0)
    actual = pyroem.fit(make_frame(columns), lambda x: model.marginal(x), start=expected.values)
    torch.testing.assert_close(actual.impute(frame), expected.impute(frame), atol=1e-4, rtol=0)
