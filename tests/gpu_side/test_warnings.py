"""What fn warns of on a worker reaches the trainer as the plain loop's warning would."""

import warnings

import pytest

from lossfleet import SampleError


def test_warning_of_every_sample_reaches_the_trainer_once(fleet):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fleet.map(lambda _: warnings.warn("ill-conditioned", RuntimeWarning, 1), range(40))
    assert [(each.category, str(each.message)) for each in caught] == [
        (RuntimeWarning, "ill-conditioned")
    ]


class Unconverged(RuntimeWarning):
    pass


class Counted(Unconverged):
    def __init__(self, done, wanted):
        super().__init__(f"{done} of {wanted}")


@pytest.mark.parametrize("match", [{"category": Unconverged}, {"module": __name__}])
def test_trainers_filters_know_a_warnings_class_and_module(fleet, match):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", **match)
        with pytest.raises(Unconverged, match="3 of 9"):
            fleet.map(lambda _: warnings.warn(Counted(3, 9), stacklevel=1), [0])


def test_warnings_of_a_call_that_fails_still_arrive(fleet):
    with pytest.warns(UserWarning, match="singular"), pytest.raises(SampleError):
        fleet.map(lambda n: warnings.warn("singular", stacklevel=1) or 1 / n, [0])
