"""Designs that users build from components, or by subclassing."""

import dataclasses

import pytest

from latenthive.memory_hierarchy.designs.builder import build_design
from latenthive.memory_hierarchy.designs.components import derived_entries
from latenthive.memory_hierarchy.designs.components.encoders import keep_trajectory
from latenthive.memory_hierarchy.designs.components.retrievers import retrieve_latents, retrieve_text
from latenthive.memory_hierarchy.designs.components.stores import store_trajectory
from latenthive.memory_hierarchy.designs.excerpts import as_remembered
from latenthive.memory_hierarchy.designs.retrieval import search_for
from latenthive.memory_hierarchy.designs.text import Text
from latenthive.protocols.task_identity import task_id
from latenthive.protocols.trajectories import Trajectory

TRAJECTORY = Trajectory("red fox", "red fox", "yes")


async def test_built_design_stores_encoded_trajectory_and_manages_existing_entries(agent):
    manager_calls = []

    async def encode_upper_case(context, trajectory):
        return dataclasses.replace(trajectory, answer=trajectory.answer.upper())

    async def record_call(context, entry, sources):
        manager_calls.append((entry.trajectory.answer, sources))

    ada = agent("none", k=1)
    ada.design = build_design(encode_upper_case, store_trajectory, retrieve_text, record_call)
    sources = await ada.session.remember([Trajectory("blue sea", "blue sea", "no")])
    await ada.write(TRAJECTORY, sources)
    remembered = await ada.read("a red fox")
    assert remembered.exchanges == (("red fox", "YES"),)
    await ada.session.forget(remembered.retrieval.ids[0])
    await ada.write(TRAJECTORY, sources)
    assert manager_calls == [("YES", sources)]


@pytest.mark.parametrize(("retriever", "expected"), [(retrieve_latents, True), (retrieve_text, False)])
def test_built_design_trains_composer_if_it_retrieves_latents(retriever, expected):
    assert build_design(keep_trajectory, store_trajectory, retriever).trains_composer is expected


async def test_text_subclass_inherits_write_without_calling_base_init(agent):
    class Confident(Text):
        def __init__(self):
            self.min_score = 0.4

        async def read(self, context, cue):
            search = await search_for(context.session, context.settings, cue)
            found = await search.nearest(context.settings.k)
            found = await search.confirm(found, [hit for hit in found.hits if hit.score > self.min_score])
            return as_remembered(found, cue.role, context.settings.max_chars)

    ada = agent("none")
    ada.design = Confident()
    await ada.write(TRAJECTORY)
    await ada.write(Trajectory("blue sea", "blue sea", "no"))
    assert (await ada.read("a red fox")).exchanges == (("red fox", "yes"),)


async def test_latent_read_computes_each_wording_key_once(agent, monkeypatch):
    ada, long_task, texts = agent("latent"), "red fox " * 400, []
    await ada.write(Trajectory(task_id(long_task), long_task, "yes"))
    monkeypatch.setattr(derived_entries, "_task_keys", {})
    monkeypatch.setattr(derived_entries, "get_wording_key", lambda text, id: texts.append(text) or "")
    for _ in range(3):
        await ada.read("fox")
    assert texts == ["fox", long_task]
