"""`benchmarks/profile_step.py` divides a step's time among kernels that overlap."""

from benchmarks.profile_step import charged_microseconds


def test_a_long_kernel_beside_a_short_one_is_not_counted_as_idle_time():
    runs = [("norm", 100, 102), ("experts", 103, 120), ("shared expert", 110, 114), ("norm", 119, 123)]
    assert charged_microseconds(runs) == {"(idle)": 1, "norm": 5, "experts": 13, "shared expert": 4}
