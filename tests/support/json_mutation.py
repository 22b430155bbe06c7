"""A Hypothesis strategy that replaces one value of a JSON document."""

import copy

from hypothesis import strategies as st

INVALID_VALUES = [None, True, 0, -1, 1e300, "", "x", "$", [], [[]], [None], [1], {}, {"a": 1}]


def _iter_key_paths(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ():
        yield from _iter_key_paths(value[key], (*path, key))


@st.composite
def mutated_json(draw, document):
    parent = document = copy.deepcopy(document)
    *path, key = draw(st.sampled_from(list(_iter_key_paths(document))[1:]))
    for step in path:
        parent = parent[step]
    parent[key] = draw(st.sampled_from(INVALID_VALUES))
    return document
