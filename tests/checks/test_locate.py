from hypothesis import given
from hypothesis import strategies as st

from orchestra.nodes.all_reduce import locate


def search(count, spoils):
    rounds = []

    def trial(groups):
        members = [member for group in groups for member in group]
        assert len(members) == len(set(members)), "a node is in two trials at once"
        rounds.append(groups)
        return ["failed" if spoils(set(group)) else "" for group in groups]

    return locate(range(count), "failed", trial), len(rounds)


@given(st.integers(3, 200), st.data())
def test_one_bad_node_is_found_in_a_few_rounds(count, data):
    bad = data.draw(st.integers(0, count - 1))
    found, rounds = search(count, lambda group: bad in group)
    assert (set(found.faulty), found.unlinked) == ({bad}, {})
    assert rounds <= 4


@given(st.integers(5, 40), st.data())
def test_a_bad_minority_is_found(count, data):
    bad = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=(count - 1) // 2))
    assert set(search(count, lambda group: bad & group)[0].faulty) == bad


@given(st.integers(3, 12), st.data())
def test_one_broken_link_costs_one_of_its_ends(count, data):
    link = data.draw(st.sets(st.integers(0, count - 1), min_size=2, max_size=2))
    (lost,) = search(count, lambda group: link <= group)[0].faulty
    assert lost in link


def test_two_nodes_cannot_be_told_apart():
    found, _ = search(2, lambda group: 1 in group)
    assert (found.faulty, set(found.unlinked)) == ({}, {0, 1})


def test_a_fault_that_has_passed_costs_nobody():
    for count in (2, 3, 8):
        found, _ = search(count, lambda group: False)
        assert not found.faulty | found.unlinked
