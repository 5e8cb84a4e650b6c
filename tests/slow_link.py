"""Times the planner's choice against the others: python tests/run.py tests/slow_link.py -s"""

from support.cluster import stays_among_the_two


def test_the_planner_on_a_slow_link(tmp_path):
    assert stays_among_the_two("inside_slow_link.py", tmp_path)
