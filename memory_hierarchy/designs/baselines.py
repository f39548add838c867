"""The published designs that latent memory is compared with."""

from functools import partial

from .builder import build_design
from .components.encoders import keep_trajectory
from .components.managers import update_stream
from .components.retrievers import retrieve_ranked, retrieve_skills, retrieve_transcripts
from .components.stores import store_skill, store_trajectory
from .gmemory.design import retrieve_from_graphs, update_graphs
from .model_calls import ModelCalls
from .text import Text


class MetaGPT(Text):
    _design = build_design(keep_trajectory, store_trajectory, retrieve_transcripts)


class Voyager(Text):
    def __init__(self) -> None:
        self._design = build_design(keep_trajectory, partial(store_skill, ModelCalls()), retrieve_skills)


class Generative(Text):
    def __init__(self) -> None:
        model = ModelCalls()
        retriever, manager = partial(retrieve_ranked, model), partial(update_stream, model)
        self._design = build_design(keep_trajectory, store_trajectory, retriever, manager)


class GMemory(Text):
    def __init__(self) -> None:
        model = ModelCalls()
        retriever, manager = partial(retrieve_from_graphs, model), partial(update_graphs, model)
        self._design = build_design(keep_trajectory, store_trajectory, retriever, manager)
