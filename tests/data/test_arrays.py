import copy
import decimal

import numpy as np
import pytest
import scipy.sparse
import torch

import pyroem
from pyroem.data import arrays
from tests.helpers import assert_same_mixture, make_blobs

pd = pytest.importorskip("pandas")

X = (8 * make_blobs(300)[0] + 40).round()  # exactly representable in every dtype of CONVERTERS


def make_read_only_copy(x):
    x = x.copy()
    x.flags.writeable = False
    return x


# A function that converts X, and the dtype that its result is fitted in.
CONVERTERS = {
    "float16": (lambda x: x.astype(np.float16), np.float32),
    "bfloat16": (lambda x: torch.tensor(x).bfloat16(), np.float32),
    "uint8": (lambda x: torch.tensor(x).byte(), np.float32),
    "uint16": (lambda x: x.astype(np.uint16), np.float32),
    "int32": (lambda x: x.astype(np.int32), np.float64),
    "int64": (lambda x: torch.tensor(x).long(), np.float64),
    "read-only": (make_read_only_copy, np.float64),
    "strided": (lambda x: torch.tensor(x.repeat(2, 1))[:, ::2], np.float64),
    "column-major": (np.asfortranarray, np.float64),
    "reversed": (lambda x: x[::-1].copy()[::-1], np.float64),
    "big-endian": (lambda x: x.astype(">f4"), np.float32),
    "objects": (lambda x: x.astype(object), np.float64),
    "masked": (np.ma.array, np.float64),
    "frame": (lambda x: pd.DataFrame({"a": x[:, 0].astype(int), "b": x[:, 1].astype(np.float32)}), np.float64),
    "nullable frame": (lambda x: pd.DataFrame(x).convert_dtypes(), np.float64),
    "frame of objects": (lambda x: pd.DataFrame(x).astype(object), np.float64),
    "frame of decimals": (lambda x: pd.DataFrame(x).map(decimal.Decimal), np.float64),
    "list": (np.ndarray.tolist, np.float64),
    "list of tensors": (lambda x: list(torch.tensor(x)), np.float64),
    "list of arrays": (list, np.float64),
}


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("name", CONVERTERS)
def test_fit_is_independent_of_the_container(name, in_blocks, monkeypatch):
    convert, fit_dtype = CONVERTERS[name]
    expected = pyroem.fit(X.astype(fit_dtype), 3, seed=0)
    if in_blocks:
        monkeypatch.setattr(arrays, "MAX_CACHED_BYTES", 0)
        monkeypatch.setattr(arrays, "_BLOCK_BYTES", 1000)
    container = convert(X)
    original = copy.deepcopy(container)
    actual = pyroem.fit(container, 3, seed=0)
    assert actual.mixture.means.dtype == expected.mixture.means.dtype
    assert_same_mixture(actual.mixture, expected.mixture)
    np.testing.assert_array_equal(actual.predict(container), expected.predict(X), strict=True)
    assert repr(container) == repr(original)


def test_booleans_are_read_as_float32():
    x = np.random.default_rng(0).random((200, 12)) < np.linspace(0.1, 0.9, 2).repeat(100)[:, None]
    assert_same_mixture(pyroem.fit(x, 2, seed=0).mixture, pyroem.fit(x.astype(np.float32), 2, seed=0).mixture, 0)


@pytest.mark.parametrize("convert", [np.asarray, pd.Series, np.ndarray.tolist], ids=["array", "series", "list"])
def test_one_dimensional_input_is_one_column(convert):
    x = convert(X[:, 0])
    expected = pyroem.fit(X[:, :1], 2, seed=0).log_prob(X[:, :1])
    torch.testing.assert_close(pyroem.fit(x, 2, seed=0).log_prob(x), expected, rtol=0, atol=0)


def with_value(value, x=X):
    """Return a copy of `x` with `value` at row 17, column 1."""
    x = x.copy()
    x[17, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (with_value(np.nan), {}, "NaN at row 17, column 1.*marginalize"),
        (with_value(-np.inf), {"missing": "marginalize"}, "inf at row 17, column 1"),
        (np.ma.masked_invalid(with_value(np.nan)), {}, "row 17, column 1"),
        (pd.DataFrame(with_value(np.nan), columns=["a", "b"]).convert_dtypes(), {}, r"row 17, column 1 \('b'\)"),
        (with_value(1e30, X.astype(np.float32)), {}, "row 17, column 1: too large"),
        ((X * 1e-25).astype(np.float32), {}, "too small"),
        (with_value("7 cm", X.astype(object)), {}, r"'7 cm' at index \(17, 1\)"),
        (pd.DataFrame({"a": X[:, 0], "kind": "x"}), {}, "'kind'.*real numbers"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=9)}), {}, "'day'.*dates"),
        (X.astype(str), {}, "text"),
        (X + 1j, {}, "complex"),
        (torch.tensor(X + 1j), {}, "complex"),
        (scipy.sparse.csr_array(X), {}, "sparse"),
        (torch.tensor(X).to_sparse(), {}, "sparse"),
        (X.astype(np.int64) + 2**60, {}, "float64 would round"),
        ([[1, 2], [3]], {}, "differ in length"),
        (np.empty((0, 2)), {}, "no rows"),
        ([], {}, "no rows"),
        (np.empty((5, 0)), {}, "no columns"),
        (X[:2], {}, "3 components to 2 rows"),
        (3.0, {}, "is a scalar"),
        (np.zeros((8, 9, 3)), {}, "[Rr]eshape.*batched=True"),
        (X, {"batched": True}, "must have shape"),
        (np.stack([X, with_value(np.nan)]), {"batched": True}, "row 17, column 1 in data set 1"),
        (X, {"sample_weight": np.ones(5)}, "one entry per row"),
        (X, {"sample_weight": with_value(-1)[:, 1]}, "not negative.*row 17"),
        (X, {"sample_weight": np.zeros(300)}, "zero for every row"),
        (X, {"labels": np.full(300, 3)}, "below 3.*row 0"),
        (X, {"labels": np.full(300, 0.5)}, "must be integers"),
        (pd.DataFrame(X), {"labels": pd.Series(np.zeros(300))[::-1]}, "different orders"),
        (
            pd.DataFrame({"a": X[:, 0], "b": np.nan}),
            {"missing": "marginalize"},
            r"no observed value in column 1 \('b'\)",
        ),
        (X, {"missing": "drop"}, "missing must be"),
    ],
)
def test_fit_rejects_invalid_input(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pyroem.fit(x, 3, **options)


def test_predict_rejects_invalid_input_and_accepts_zero_rows():
    frame = pd.DataFrame(X, columns=["a", "b"])
    fit = pyroem.fit(frame, 3)
    for x, message in [
        (X[:, :1], "2 dimensions"),
        (with_value(np.nan), "row 17, column 1"),
        (frame.rename(columns={"b": "c"}), "columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(x)
    assert fit.predict(X[:0]).shape == (0,)
