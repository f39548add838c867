"""`Prompt.segments` orders token ids and latents."""

import pytest
from engine_reference import make_random_latents

from latenthive.protocols.generation import Prompt

LATENTS = make_random_latents(0)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (Prompt((1, 2, 3), LATENTS, 2), ((1, 2), LATENTS, (3,))),
        (Prompt((1, 2), LATENTS, 0), (LATENTS, (1, 2))),
        (Prompt((1, 2), LATENTS, 2), ((1, 2), LATENTS)),
        (Prompt((1, 2), None, 1), ((1, 2),)),
        (Prompt(()), ()),
    ],
)
def test_segments_are_ordered_and_never_empty(prompt, expected):
    assert prompt.segments == expected
