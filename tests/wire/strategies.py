"""Random spaces, nested up to two deep."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
simple_spaces = st.one_of(
    st.builds(
        Box,
        st.sampled_from([-np.inf, -2.5]),
        st.sampled_from([np.inf, 0.1]),
        shapes,
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(Box, st.just(0), st.just(100), shapes, st.sampled_from([np.uint8, np.int64])),
    st.builds(Discrete, st.integers(1, 5), start=st.integers(-2, 2)),
    st.builds(MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(MultiBinary, st.integers(1, 4)),
)
any_space = st.recursive(
    simple_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from("zab"), parts, min_size=1).map(
            lambda d: Dict(list(d.items()))
        )
    ),
    max_leaves=5,
)
