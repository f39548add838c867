"""LatentMem: the composer turns the nearest successes into latents for the role."""

from .builder import build_design
from .components.encoders import keep_trajectory
from .components.retrievers import retrieve_latents
from .components.stores import store_trajectory
from .text import Text


class Latent(Text):
    trains_composer = True
    _design = build_design(keep_trajectory, store_trajectory, retrieve_latents)
