"""The list behind tensor arrays and their gradients, against a dict."""

from operator import add

from hypothesis import given
from hypothesis import strategies as st

from fluidc.graph_compiler.ops.sparse_list import SparseList

POSITIONS = [0, 1, 15, 16, 17, 255, 256, 4096, 2**40]
WRITES = st.lists(st.tuples(st.sampled_from(POSITIONS), st.none() | st.integers(0, 9)))


def versions(writes):
    found = [(SparseList(), {})]
    for position, entry in writes:
        entries, expected = found[-1]
        found.append((entries.put(position, entry), {**expected, position: entry}))
    return found


@given(WRITES)
def test_a_write_leaves_earlier_versions_as_they_were(writes):
    for entries, expected in versions(writes):
        for position in (-1, 2, 2**50, *POSITIONS):
            assert entries.get(position) == expected.get(position)


@given(WRITES, WRITES)
def test_merging_combines_what_both_have(first, second):
    (a, in_a), (b, in_b) = versions(first)[-1], versions(second)[-1]
    for position in POSITIONS:
        parts = [each[position] for each in (in_a, in_b) if each.get(position) is not None]
        assert a.merged(b, add).get(position) == (sum(parts) if parts else None)
