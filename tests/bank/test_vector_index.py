"""One contract, tested on every search backend."""

import subprocess
import sys
import threading
import time
from importlib import metadata

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latenthive.memory_hierarchy.bank.index import gpu, installation, inverted
from latenthive.memory_hierarchy.bank.index.settings import IndexSettings
from latenthive.memory_hierarchy.bank.index.vector_index import VectorIndex
from latenthive.protocols.errors import InputError

DIMENSIONS = 64
VECTOR_COUNT = 3000
APPROXIMATE_SETTINGS = IndexSettings(exact_limit=1000, device="cpu")


def normalize_vectors(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def make_clustered_vectors(count, seed, topic_seed=0, dimensions=DIMENSIONS):
    centres = np.random.default_rng(topic_seed).normal(size=(40, dimensions))
    rng = np.random.default_rng([seed, 1])
    return normalize_vectors(centres[rng.integers(40, size=count)] + 0.8 * rng.normal(size=(count, dimensions)))


IDS = 5 + 3 * np.arange(VECTOR_COUNT)
VECTORS = make_clustered_vectors(VECTOR_COUNT, 1)
QUERIES = make_clustered_vectors(200, 2)


def compute_recall(index, ids, vectors, queries=QUERIES):
    expected = ids[np.argsort(-queries @ vectors.T, axis=1)[:, :5]]
    return (index.search(queries, 5)[1][:, :, None] == expected[:, None]).any(axis=1).mean()


class FakeGpuIndex:
    """A CPU index with the interface and limits of a GPU index: k <= 2048, and no concurrent calls."""

    _device_lock = threading.Lock()

    def __init__(self, dimensions):
        self.index = faiss.IndexFlatIP(dimensions)

    def _call_exclusively(self, call, *arguments):
        assert self._device_lock.acquire(blocking=False), "two threads are using the device"
        try:
            time.sleep(0.0005)
            return call(*arguments)
        finally:
            self._device_lock.release()

    def add(self, vectors):
        self._call_exclusively(self.index.add, vectors)

    def search(self, queries, k):
        assert k <= 2048
        return self._call_exclusively(self.index.search, queries, k)


@pytest.fixture(params=["exact", "approximate", "gpu logic on the cpu", "gpu"])
def index_settings(request, monkeypatch):
    if request.param == "gpu" and not faiss.get_num_gpus():
        pytest.skip("FAISS finds no GPU")
    if request.param == "gpu logic on the cpu":
        monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
        monkeypatch.setattr(gpu, "_create_device_index", FakeGpuIndex)
    settings_by_backend = {"exact": IndexSettings(device="cpu"), "approximate": APPROXIMATE_SETTINGS}
    return settings_by_backend.get(request.param, IndexSettings(exact_limit=1000, device="cuda"))


def build_index(index_settings, ids=IDS, vectors=VECTORS):
    index = VectorIndex(vectors.shape[1], index_settings)
    index.add(ids, vectors)
    assert index.wait_until_built(60)
    assert index.is_accelerated == (index_settings.exact_limit < len(ids))
    return index


def test_search_returns_nearest_with_exact_scores(index_settings):
    index = build_index(index_settings)
    assert compute_recall(index, IDS, VECTORS) >= (0.95 if index_settings == APPROXIMATE_SETTINGS else 1)
    scores, ids = index.search(QUERIES, 5)
    np.testing.assert_allclose(scores, np.einsum("qd,qkd->qk", QUERIES, VECTORS[(ids - 5) // 3]), atol=1e-6)
    assert (np.diff(scores, axis=1) <= 0).all()
    assert np.array_equal(index.search(QUERIES[7:8], 5)[0][0], scores[7])


def test_added_vector_is_immediately_searchable(index_settings):
    index = build_index(index_settings)
    index.add(np.array([10**12]), QUERIES[:1])
    assert index.search(QUERIES[:1], 1)[1].tolist() == [[10**12]]


def test_search_skips_removed_entries_and_returns_next_nearest(index_settings):
    index = build_index(index_settings)
    nearest = np.argsort(-VECTORS @ QUERIES[0])
    index.remove(np.concatenate([IDS[nearest[:550]], IDS[nearest[:3]], [0, 6, 10**9]]))
    assert len(index) == VECTOR_COUNT - 550
    assert index.search(QUERIES[:1], 5)[1][0].tolist() == IDS[nearest[550:555]].tolist()
    assert np.isin(index.search(QUERIES, 20)[1], IDS[nearest[550:]]).all()


def test_k_may_exceed_device_limit_and_index_size(index_settings):
    index = build_index(index_settings)
    index.remove(IDS[:10])
    for k in (100, 2500, VECTOR_COUNT + 5):
        scores, ids = index.search(QUERIES[:2], k)
        live_count = min(k, VECTOR_COUNT - 10)
        assert len(np.intersect1d(ids[0, :live_count], IDS[10:])) == live_count
        assert (ids[:, live_count:] == -1).all() and np.isneginf(scores[:, live_count:]).all()


def test_duplicate_vectors_rank_newest_first(index_settings):
    vectors = VECTORS.copy()
    vectors[::10] = QUERIES[0]
    assert build_index(index_settings, IDS, vectors).search(QUERIES[:1], 3)[1][0].tolist() == IDS[::10][:-4:-1].tolist()


def test_emptied_index_resets_and_rebuilds(index_settings):
    index = build_index(index_settings)
    index.remove(IDS)
    assert len(index) == 0 and not index.is_accelerated
    assert (index.search(QUERIES, 2)[1] == -1).all()
    index.add(IDS + 10**6, VECTORS)
    assert index.wait_until_built(60) and compute_recall(index, IDS + 10**6, VECTORS) >= 0.95


def test_snapshot_preserves_results_and_excludes_removed_vectors(index_settings, tmp_path):
    index = build_index(index_settings)
    index.remove(IDS[::7])
    index.save(tmp_path / "index", 12345)
    data = (tmp_path / "index").read_bytes()
    assert VECTORS[1].tobytes() in data and VECTORS[7].tobytes() not in data
    loaded_index, upto_seq = VectorIndex.open(tmp_path / "index", DIMENSIONS, index_settings)
    # Loaded from the snapshot, not rebuilt.
    assert loaded_index.is_accelerated or index_settings != APPROXIMATE_SETTINGS
    assert loaded_index.wait_until_built(60) and (upto_seq, len(loaded_index)) == (12345, len(index))
    assert np.array_equal(loaded_index.search(QUERIES, 5)[1], index.search(QUERIES, 5)[1])
    is_retained = np.arange(VECTOR_COUNT) % 7 != 0
    assert compute_recall(loaded_index, IDS[is_retained], VECTORS[is_retained]) >= 0.95
    new_vectors = make_clustered_vectors(2100, 3)
    loaded_index.add(10**6 + np.arange(2100), new_vectors)
    assert loaded_index.wait_until_built(60)
    assert (
        compute_recall(
            loaded_index,
            np.append(IDS[is_retained], 10**6 + np.arange(2100)),
            np.vstack([VECTORS[is_retained], new_vectors]),
        )
        >= 0.95
    )


def test_threads_read_their_writes_while_indexes_grow_and_are_saved(index_settings, tmp_path, caplog):
    vectors, failures = make_clustered_vectors(6000, 4), []
    indexes = [VectorIndex(DIMENSIONS, index_settings) for _ in range(2)]

    def write_and_search(index):
        for start in range(0, len(vectors), 200):
            index.add(np.arange(start, start + 200), vectors[start : start + 200])
            index.remove(np.array([start]))
            result_ids = index.search(vectors[[start, start + 1, start // 400 * 200 + 2]], 1)[1][:, 0].tolist()
            if result_ids[0] == start or result_ids[1:] != [start + 1, start // 400 * 200 + 2]:
                failures.append(result_ids)

    writers = [threading.Thread(target=write_and_search, args=(index,)) for index in indexes]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        indexes[0].search(QUERIES[:8], 5)
        indexes[0].save(tmp_path / "index", 0)
        assert VectorIndex.open(tmp_path / "index", DIMENSIONS, IndexSettings(device="cpu"))
    assert not failures
    assert all(index.wait_until_built(60) and len(index) == 5970 for index in indexes) and not caplog.records


def test_build_blocks_neither_reads_nor_writes(monkeypatch):
    started, release, train = threading.Event(), threading.Event(), inverted.InvertedLists.train

    def train_after_release(*arguments):
        started.set()
        assert release.wait(60)
        return train(*arguments)

    monkeypatch.setattr(inverted.InvertedLists, "train", train_after_release)
    index = VectorIndex(DIMENSIONS, APPROXIMATE_SETTINGS)
    index.add(IDS[:1500], VECTORS[:1500])
    assert started.wait(60)
    index.add(IDS[1500:], VECTORS[1500:])
    index.remove(IDS[:100])
    assert compute_recall(index, IDS[100:], VECTORS[100:]) == 1 and not index.wait_until_built(0)
    release.set()
    assert index.wait_until_built(60) and index.is_accelerated
    assert compute_recall(index, IDS[100:], VECTORS[100:]) >= 0.95


def test_recall_holds_for_new_topics_and_outlier_queries():
    index = build_index(APPROXIMATE_SETTINGS)
    new_vectors = make_clustered_vectors(VECTOR_COUNT, 5, topic_seed=1)
    queries = make_clustered_vectors(200, 6, topic_seed=1)
    assert compute_recall(index, IDS, VECTORS, queries) >= 0.9
    index.add(IDS + 10**6, new_vectors)
    assert index.wait_until_built(60)
    assert compute_recall(index, np.append(IDS, IDS + 10**6), np.vstack([VECTORS, new_vectors]), queries) >= 0.95


@pytest.mark.parametrize("dimensions", [1, 7, 50, 99])
def test_any_dimension_count_and_identical_vectors_can_be_indexed(dimensions):
    vectors = make_clustered_vectors(1100, 7, dimensions=dimensions)
    for rows in (vectors, np.repeat(vectors[:1], 1100, axis=0)):
        scores, _ = build_index(APPROXIMATE_SETTINGS, IDS[:1100], rows).search(rows[:20], 1)
        np.testing.assert_allclose(scores, 1, atol=1e-5)


def test_failed_build_falls_back_to_exact_search(monkeypatch, caplog):
    def raise_out_of_memory(dimensions):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(gpu, "_create_device_index", raise_out_of_memory)
    index = VectorIndex(DIMENSIONS, IndexSettings())
    index.add(IDS, VECTORS)
    assert index.wait_until_built(60) and compute_recall(index, IDS, VECTORS) == 1
    assert "out of memory" in caplog.text


def test_process_exits_cleanly_during_build():
    program = (
        "import numpy as np\n"
        "from latenthive.memory_hierarchy.bank.index.vector_index import IndexSettings, VectorIndex\n"
        "index = VectorIndex(64, IndexSettings(device='cpu'))\n"
        "index.add(np.arange(200_000), np.random.rand(200_000, 64))\n"
        "import atexit; atexit.register(lambda: print(index.is_accelerated))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "False\n", "")


def test_damaged_snapshot_is_rejected(tmp_path):
    path = tmp_path / "index"
    assert VectorIndex.open(path, DIMENSIONS, APPROXIMATE_SETTINGS) is None
    build_index(APPROXIMATE_SETTINGS).save(path, 1)
    valid_bytes = path.read_bytes()
    assert VectorIndex.open(path, DIMENSIONS + 1, APPROXIMATE_SETTINGS) is None
    bit_flip_variants = (
        valid_bytes[:offset] + bytes([valid_bytes[offset] ^ 0x80]) + valid_bytes[offset + 1 :]
        for offset in (*range(41), 9999, len(valid_bytes) - 9)
    )
    for damaged_bytes in (b"", valid_bytes[:20], valid_bytes[:-1], valid_bytes + b"\0", *bit_flip_variants):
        path.write_bytes(damaged_bytes)
        assert VectorIndex.open(path, DIMENSIONS, APPROXIMATE_SETTINGS) is None


def test_failed_save_keeps_old_snapshot(tmp_path, monkeypatch):
    index = build_index(IndexSettings(device="cpu"))
    index.save(tmp_path / "index", 1)

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        index.save(tmp_path / "index", 2)
    assert VectorIndex.open(tmp_path / "index", DIMENSIONS, IndexSettings())[1] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_invalid_ids_and_vectors_leave_index_unchanged():
    index = build_index(APPROXIMATE_SETTINGS, IDS[:2], VECTORS[:2])
    for ids, vectors in (([8], VECTORS[:1]), ([20, 20], VECTORS[:2]), ([20], VECTORS[:1] * np.nan), ([20], [[1.0]])):
        with pytest.raises(ValueError, match="An index needs"):
            index.add(np.array(ids), np.array(vectors))
    assert len(index) == 2


def test_cuda_device_without_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 0)
    with pytest.raises(InputError, match="faiss-gpu"):
        VectorIndex(DIMENSIONS, IndexSettings(device="cuda"))


def test_two_faiss_distributions_are_rejected(tmp_path, monkeypatch):
    for name in ("faiss_cpu", "faiss_gpu"):
        (tmp_path / f"{name}-1.16.dist-info").mkdir()
        (tmp_path / f"{name}-1.16.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.16\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("faiss-gpu") == "1.16"
    installation.check_faiss.cache_clear()
    with pytest.raises(InputError, match="pip uninstall -y faiss-cpu faiss-gpu"):
        VectorIndex(DIMENSIONS, IndexSettings())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 400), st.floats(0, 1), st.integers(1, 40)), max_size=6))
def test_exact_search_matches_brute_force_sort(steps):
    index = VectorIndex(DIMENSIONS, IndexSettings(exact_limit=VECTOR_COUNT, device="cpu"))
    is_live = np.zeros(VECTOR_COUNT, bool)
    used_count = 0
    for added_count, removal_fraction, k in steps:
        index.add(IDS[used_count : used_count + added_count], VECTORS[used_count : used_count + added_count])
        is_live[used_count : used_count + added_count] = True
        used_count += added_count
        removed_indices = np.flatnonzero(np.random.default_rng(used_count).random(used_count) < removal_fraction**3)
        index.remove(IDS[removed_indices])
        is_live[removed_indices] = False
        expected = IDS[is_live][np.argsort(-QUERIES[:3] @ VECTORS[is_live].T, axis=1)[:, :k]]
        padded = np.pad(expected, ((0, 0), (0, k - expected.shape[1])), constant_values=-1)
        assert np.array_equal(index.search(QUERIES[:3], k)[1], padded) and len(index) == is_live.sum()
