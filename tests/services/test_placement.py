import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latenthive.actors.runtime import rpc
from latenthive.cluster.services import placement
from latenthive.cluster.services.placement import Node, get_live_nodes, pin_to_node, place_models, place_shards
from latenthive.protocols.errors import InputError, ServiceError


def make_nodes(*gpus):
    return [Node(f"id{n}", f"10.0.0.{n}", cpus=8, gpus=count, free_gpus=count) for n, count in enumerate(gpus)]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(any), st.integers(1, 12), st.data())
def test_placements_fit_gpus_in_any_start_order(gpus, engines, data):
    learners = data.draw(st.integers(1, 4))
    placements = place_models(make_nodes(*gpus), engines, learners)
    assert (len(placements.engines), len(placements.learners)) == (engines, learners)
    free_capacity = {node: [10_000] * node.gpus for node in make_nodes(*gpus)}
    for actor_placement in data.draw(
        st.permutations([*placements.engines, *placements.learners, *placements.composers])
    ):
        # Like Ray, allocate each fraction from the fullest device with enough capacity.
        required_units, devices = round(actor_placement.gpu_fraction * 10_000), free_capacity[actor_placement.node]
        assert required_units > 0
        devices[devices.index(min(free_units for free_units in devices if free_units >= required_units))] -= (
            required_units
        )


def test_gpus_are_shared_only_if_fewer_than_models():
    single_gpu_placements = place_models(make_nodes(0, 1), 1, 1)
    multi_gpu_placements = place_models(make_nodes(2, 4), 3, 2)
    assert {
        (actor_placement.node.id, actor_placement.gpu_fraction)
        for actor_placement in (
            *single_gpu_placements.engines,
            *single_gpu_placements.learners,
            *single_gpu_placements.composers,
        )
    } == {("id1", 0.3333)}
    assert {
        actor_placement.gpu_fraction
        for actor_placement in (
            *multi_gpu_placements.engines,
            *multi_gpu_placements.learners,
            *multi_gpu_placements.composers,
        )
    } == {1}


def test_engines_get_dedicated_gpus_first():
    placements = place_models(make_nodes(3), 2, 1)
    assert [
        actor_placement.gpu_fraction
        for actor_placement in (*placements.engines, *placements.learners, *placements.composers)
    ] == [1, 1, 0.5, 0.5]


def test_cpu_engines_are_spread_over_nodes():
    placements = place_models(make_nodes(0, 0, 1), 6, 1, gpu=False)
    assert Counter(
        (actor_placement.node.id, actor_placement.gpu_fraction) for actor_placement in placements.engines
    ) == {(f"id{n}", 0): 2 for n in range(3)}


def test_place_models_rejects_missing_or_busy_gpus():
    with pytest.raises(InputError, match=r"no node .* has one"):
        place_models(make_nodes(0), 1, 1, gpu=True)
    with pytest.raises(ServiceError, match="Other jobs hold every GPU"):
        place_models([replace(make_nodes(2)[0], free_gpus=0)], 1, 1)


def test_shards_are_placed_on_nodes_with_their_files(monkeypatch, tmp_path):
    first_node, second_node = nodes = make_nodes(0, 0)
    directories, files = [tmp_path / "a", tmp_path / "b"], (("log", 1),)

    def place_with_listings(first_listings, second_listings, new=False):
        monkeypatch.setattr(
            placement, "_list_on_all_nodes", lambda *_: {first_node: first_listings, second_node: second_listings}
        )
        return place_shards(nodes, directories, new=new)

    assert place_with_listings([(), files], [files, ()]) == [second_node, first_node]
    assert place_with_listings([files, files], [files, files]) == [first_node, second_node]
    assert place_with_listings([(), ()], [(), ()], new=True) == [first_node, second_node]
    with pytest.raises(ServiceError, match=r"No node .* holds .*/b\."):
        place_with_listings([files, ()], [(), ()])
    with pytest.raises(InputError, match="different copies"):
        place_with_listings([files, files], [(("log", 2),), ()])


async def test_ray_accepts_placement_options(ray_cluster, tmp_path):
    class EmptyActor:
        pass

    nodes = get_live_nodes()
    (tmp_path / "log").touch()
    (shard_node,) = place_shards(nodes, [tmp_path], new=False)
    options = pin_to_node(shard_node), place_models(nodes, 1, 1).composers[0].options
    actors = [rpc.spawn_actor(EmptyActor, label="The actor", **actor_options) for actor_options in options]
    assert await asyncio.gather(*map(rpc.wait_until_ready, actors)) == [None, None]
    for actor in actors:
        rpc.stop_actor(actor)


@pytest.mark.parametrize("gpu_count", [0, 1])
def test_added_engines_are_placed_on_idle_nodes(gpu_count):
    nodes = make_nodes(*[gpu_count] * 5)
    placements = place_models(nodes, 1, 1)
    occupied = [*placements.engines, *placements.learners, *placements.composers]
    for _ in range(2):
        occupied.append(placement.place_added_engine(nodes, occupied))
    assert {actor_placement.node for actor_placement in occupied} == set(nodes)
    if gpu_count:
        with pytest.raises(ServiceError, match="Every GPU"):
            placement.place_added_engine(nodes, occupied)
