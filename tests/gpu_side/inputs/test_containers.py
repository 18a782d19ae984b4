"""Ordinary batches: data sets, dataclasses, TensorDicts, and what `default_collate` makes."""

import collections
import dataclasses
import warnings

import numpy as np
import pytest
import torch
from plain import assert_same, leaf, loop
from torch.utils import data

from lossfleet.gpu_side.inputs.batch import split


class Squares(data.Dataset):
    """It never raises IndexError."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index**2


class Stream(data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter([0, 1, 4])


class Graphs(Squares):
    """As PyG's `Batch`: an index gives a graph, while iteration and `keys` give its fields."""

    num_graphs = 3

    def keys(self):
        return ["x", "edge_index"]

    def __iter__(self):
        return iter([("x", None), ("edge_index", None)])


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    points: torch.Tensor
    names: list
    mask: torch.Tensor | None = None

    def __post_init__(self):
        assert self.points.ndim == 2

    def size(self):
        return self.points.square().sum() * len(self.names) * (self.mask is None)


@pytest.mark.parametrize(
    "batch",
    [
        Squares(),
        Stream(),
        Graphs(),
        collections.deque([0, 1, 4]),
        {"a": 0, "b": 1, "c": 4}.values(),
        data.Subset(range(9), [0, 1, 4]),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_ordered_collection_is_split_by_position(fleet, batch):
    assert fleet.map(int, batch) == [0, 1, 4]


class Refilled(Squares):
    """It reads every sample into the same dict, tensor and array."""

    def __init__(self):
        self.sample = {"image": torch.zeros(2), "label": np.zeros((2, 2), order="F")}

    def __getitem__(self, index):
        self.sample["image"].fill_(index)
        self.sample["label"].fill(-index)
        self.sample["index"] = index
        return self.sample


def test_reader_that_fills_one_buffer_gives_each_sample_its_own_values(fleet):
    def fn(sample):
        image, label, index = sample.values()
        return image.tolist(), label.tolist(), label.flags.f_contiguous, index

    reader = Refilled()
    expected = [fn(reader[index]) for index in range(3)]
    assert fleet.map(fn, reader) == expected
    assert list(fleet.imap(fn, (reader[index] for index in range(3)))) == expected


def test_series_is_split_by_position_and_a_frame_is_refused(inline):
    pandas = pytest.importorskip("pandas")
    assert inline.map(int, pandas.Series([0, 1, 4], index=[2, 1, 0])) == [0, 1, 4]
    with pytest.raises(TypeError, match="to_dict"):
        inline.map(int, pandas.DataFrame({0: [1, 2], 1: [3, 4]}))


@pytest.mark.parametrize(
    ("batch", "advice"),
    [
        ("ab", "a list of them"),
        (bytearray(2), "a list of them"),
        ({1, 2}, "sorted"),
        (iter([1]), "imap"),
        (torch.nn.ModuleDict({"a": torch.nn.Tanh()}), "one item a sample"),
        (None, "as a keyword"),
    ],
)
def test_what_has_no_samples_is_refused_with_advice(inline, batch, advice):
    with pytest.raises(TypeError, match=f"no samples.*{advice}"):
        inline.map(int, batch)


def test_sparse_matrix_is_refused_with_advice_that_works(inline):
    matrix = pytest.importorskip("scipy.sparse").eye(2)
    with pytest.raises(TypeError, match=r"argument 0 .*list\(it.tocsr\(\)\)"):
        inline.map(len, matrix)
    assert inline.map(lambda row: int(row.argmax()), list(matrix.tocsr())) == [0, 1]


def test_module_list_and_jagged_tensor_get_gradients(fleet):
    heads = torch.nn.ModuleList(torch.nn.Linear(2, 1).double() for _ in range(2))
    pieces = [leaf(3, 2), leaf(5, 2)]
    jagged = torch.nested.as_nested_tensor(pieces, layout=torch.jagged)

    def fn(head, x):
        return head(x).square().sum()

    found = fleet.loss(fn, reduction="none")(heads, jagged)
    assert_same(found, loop(fn, heads, pieces), [*pieces, *heads.parameters()])


def test_dataclass_keeps_its_class_and_its_none(fleet):
    x = leaf(2, 3)
    plain = x.square().sum(1) * torch.tensor([1, 2])
    batch = Scene(x, ["a", "bc"])
    assert_same(fleet.loss(lambda scene: scene.size(), reduction="none")(batch), plain, [x])

    def with_gradient(scene):
        return scene.size(), {"points": 2 * scene.points * len(scene.names)}

    assert_same(fleet.loss(with_gradient, reduction="none", grad="returned")(batch), plain, [x])
    assert fleet.map(lambda sample: sample, {"a": [1], "b": None}) == [{"a": 1, "b": None}]


@pytest.mark.slow
def test_tensordict_gives_tensordicts(fleet):
    tensordict = pytest.importorskip("tensordict")
    x = leaf(2, 3, 4)
    batch = tensordict.TensorDict({"x": x, "next": {"y": x.exp()}, "tag": "abc"}, [2, 3])

    def fn(sample):
        assert sample.batch_size == (3,)
        return (sample[1]["x"] * sample["next", "y"]).sum() * len(sample[0]["tag"])

    assert_same(fleet.loss(fn, reduction="none")(batch), loop(fn, batch), [x])


def test_tensordict_gives_dicts_of_arrays_with_numpy(fleet):
    tensordict = pytest.importorskip("tensordict")
    x = leaf(2, 3)
    batch = tensordict.TensorDict({"next": {"x": x}}, [2])
    # A tensor's `std` divides by n - 1.
    found = fleet.task(lambda sample: float(sample["next"]["x"].std()), numpy=True)(batch)
    assert found == pytest.approx(x.detach().numpy().std(axis=1))


def collated(count):
    return data.default_collate([{"size": (n, 10 + n), "x": 1.0} for n in range(count)])


def test_collated_list_that_fits_both_readings_warns_once(inline):
    task = inline.task(lambda sample: sample["size"].tolist())
    with pytest.warns(UserWarning, match=r"\['size'\] is a list.*torch.stack") as caught:
        assert task(collated(2)) == task(collated(2)) == [[0, 1], [10, 11]]
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="is a list"):
        inline.task(len)({"size": collated(5)["size"]})


@pytest.mark.parametrize("order", [("size", "x"), ("x", "size")])
def test_collated_list_that_does_not_fit_gets_advice_that_works(inline, order):
    batch = {key: collated(3)[key] for key in order}
    with pytest.raises(ValueError, match=r"\['size'\] is a list.*torch.stack\(it, dim=1\)"):
        inline.map(len, batch)
    batch["size"] = torch.stack(batch["size"], dim=1)
    assert inline.map(lambda sample: sample["size"].tolist(), batch)[2] == [2, 12]


def test_list_that_fits_one_reading_is_silent(inline):
    with warnings.catch_warnings(action="error"):
        inline.task(len)({"boxes": [torch.ones(2), torch.ones(3)]})
        inline.task(len)({"boxes": [torch.ones(3), torch.ones(3)], "x": torch.ones(2)})


@pytest.mark.parametrize("sample", [bytes(101), "x" * 101, {"a": [bytes(60), bytes(60)]}])
def test_bytes_and_strings_count_toward_a_samples_limit(inline, sample, monkeypatch):
    monkeypatch.setattr(split, "MAX_SAMPLE_BYTES", 100)
    with pytest.raises(ValueError, match="sample 1 holds"):
        inline.map(len, [bytes(100), sample])
