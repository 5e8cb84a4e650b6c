"""Times jobs on links that `tc` slows down: python tests/run.py tests/slow_link.py -s"""

from support.cluster import LOOPBACK, addresses_used_by, stays_among_the_two


def test_the_planner_on_a_slow_link(tmp_path):
    assert stays_among_the_two("inside_slow_link.py", tmp_path)


def test_ulysses_on_a_limited_link(tmp_path):
    assert addresses_used_by("inside_limited_link.py", tmp_path, "connect") <= LOOPBACK
