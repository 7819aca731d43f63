import numpy as np
import pytest

import feedline as fl


class Bulk:
    def __init__(self, broken=None):
        self.broken, self.requests = broken, []

    def __len__(self):
        return 500

    def __getitem__(self, index):
        raise AssertionError("__getitems__ is there to be used")

    def __getitems__(self, indices):
        self.requests.append(indices)
        if self.broken in indices:
            raise KeyError("broken")
        return [-index for index in indices]


def test_getitems_is_asked_for_many_at_once():
    data = Bulk()
    assert np.concatenate(list(fl.source(data).batch(50))).tolist() == [-n for n in range(500)]
    assert all(type(request) is list and len(request) >= 50 for request in data.requests)


def test_a_failure_in_getitems_names_its_element():
    with pytest.raises(KeyError, match="source, at element 77 "):
        list(fl.source(Bulk(broken=77)).batch(50))


def test_a_tuple_of_arrays_is_columns_and_any_other_tuple_is_samples():
    assert fl.source((np.arange(3), np.arange(3) * 2))[2] == (2, 4)
    assert list(fl.source(([1, 2], [3, 4]))) == [[1, 2], [3, 4]]


def test_a_list_beside_an_array_is_a_column_too():
    assert len(fl.source((np.zeros((100, 3)), list(range(100))))) == 100
    assert fl.source({"x": np.arange(3), "name": tuple("abc")})[1] == {"x": 1, "name": "b"}
