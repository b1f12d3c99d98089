import itertools
import os
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import pyroem
from tests import helpers

MIXTURE = helpers.make_mixture([[0.1, -2], [3, 4.5]], [0.5, 2], [0.25, 0.75])
WITH_BACKGROUND = pyroem.SphericalMixture(
    MIXTURE.weights, MIXTURE.means, MIXTURE.variances, pyroem.Background(0.01, [1.5, -0.25], 900), columns=["width", 7]
)


def assert_identical_mixture(actual, expected):
    assert actual.columns == expected.columns
    torch.testing.assert_close(actual.background, expected.background, rtol=0, atol=0)
    for name in ("weights", "means", "variances"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), rtol=0, atol=0)


def test_round_trip_is_exact(tmp_path, dtype, device):
    for base_mixture, shape in itertools.product((MIXTURE, WITH_BACKGROUND), ((), (3,))):
        mixture = base_mixture.to(device, dtype).expand(shape)
        pyroem.save(mixture, tmp_path / "mixture")
        assert_identical_mixture(pyroem.load(str(tmp_path / "mixture"), device), mixture)
    assert os.listdir(tmp_path) == ["mixture"]


@pytest.mark.parametrize(("version", "mixture"), [(1, MIXTURE), (2, WITH_BACKGROUND), ("2-checksum", WITH_BACKGROUND)])
def test_load_reads_every_format_version(version, mixture):
    path = Path(__file__).parents[1] / "fixtures" / f"version-{version}.safetensors"
    assert_identical_mixture(pyroem.load(path), mixture)


def test_failed_save_preserves_the_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    pyroem.save(MIXTURE, tmp_path / "mixture")
    with pytest.raises(ValueError, match="means"):
        pyroem.save(pyroem.SphericalMixture([1.0], [[torch.nan]], [1.0], validate_args=False), tmp_path / "mixture")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        pyroem.save(MIXTURE.to(torch.float32), tmp_path / "mixture")
    assert_identical_mixture(pyroem.load(tmp_path / "mixture"), MIXTURE)
    assert os.listdir(tmp_path) == ["mixture"]


@pytest.mark.parametrize("create_entry", [os.mkdir, os.mkfifo])
def test_save_rejects_a_path_that_is_not_a_regular_file(tmp_path, create_entry):
    create_entry(tmp_path / "mixture")
    (tmp_path / "link").symlink_to(tmp_path / "mixture")
    for name in ("mixture", "link"):
        with pytest.raises(ValueError, match="not a regular file"):
            pyroem.save(MIXTURE, tmp_path / name)
    assert not (tmp_path / "mixture").is_file()


def serialize_mixture(version="1", **overrides):
    tensors = {"weights": MIXTURE.weights, "means": MIXTURE.means, "variances": MIXTURE.variances} | overrides
    return safetensors.torch.save(tensors, {"format": "pyroem.SphericalMixture", "version": version})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (serialize_mixture()[:-5], "truncated"),
        (pickle.dumps(MIXTURE), "not a pyroem mixture"),
        (safetensors.torch.save({"weights": torch.ones(1)}), "not a pyroem mixture"),
        (serialize_mixture("3"), "newer pyroem"),
        (serialize_mixture(variances=-MIXTURE.variances), "is corrupt"),
    ],
    ids=["empty", "truncated", "pickle", "no metadata", "newer version", "negative variances"],
)
def test_load_rejects_an_invalid_file(tmp_path, content, message):
    (tmp_path / "mixture").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        pyroem.load(tmp_path / "mixture")


@pytest.mark.parametrize("mixture", [MIXTURE.to(torch.float32), WITH_BACKGROUND], ids=["version 1", "version 2"])
def test_load_rejects_every_flipped_bit(tmp_path, mixture):
    pyroem.save(mixture, path := tmp_path / "mixture")
    content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for index, bit in itertools.product(range(len(content)), range(8)):
            file.seek(0)
            file.write(content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :])
            with pytest.raises(ValueError, match=r"corrupt|not a pyroem mixture"):
                pyroem.load(path)


def test_load_rejects_a_zeroed_page(tmp_path):
    pyroem.save(helpers.make_mixture(torch.ones(4, 500)), path := tmp_path / "mixture")
    content = path.read_bytes()
    path.write_bytes(content[:4096] + bytes(4096) + content[8192:])
    with pytest.raises(ValueError, match="does not match its checksum"):
        pyroem.load(path)
