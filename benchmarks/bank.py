"""The bank at scale, against Chroma: durable ingest, batched search at equal recall, and a restart after a crash.

    LATENTHIVE_DATA=... python benchmarks/bank.py --chroma-python VENV/bin/python

Real texts are embedded by MiniLM, once. A thousand are held out as the queries, and the rest are entries. Each further
entry is the normalised `a + w * b` of two random real entries, with w from 0.3 to 1: a text on two topics. Those fill
the gaps between topics, which makes approximate search harder than on the real ones alone.

Each store runs embedded in a process of its own. Both are given the same vectors and texts in the same batches, and
return the texts with their results. Chroma uses every core. The bank's two shards share one thread, where a run gives
each a process, and build their indexes on others. Chroma's process needs only numpy and chromadb.
"""

import argparse
import asyncio
import csv
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
K, QUERY_COUNT, WRITE_BATCH_SIZE, QUERY_BATCH_SIZE = 5, 1000, 5000, 64
CHROMA_MAX_ENTRIES = 100_000
CHROMA_EF_SEARCH_VALUES = (25, 35, 50, 75, 100, 150, 200, 300, 500, 800, 1200)
LOWER_RECALLS = (0.9, 0.85)
TARGETS = {"recall": 0.95, "ingest": 5, "search": 2, "restart_seconds": 15, "restart_gigabytes": 3}


def read_texts(data_directory: Path) -> list[str]:
    texts = []
    for name in ("train", "test"):
        with (data_directory / f"banking77/{name}.csv").open(newline="") as file:
            texts += [row["text"] for row in csv.DictReader(file)]
    for name in ("popqa/popqa_full_qa.jsonl", "triviaqa/triviaqa_test.jsonl"):
        texts += [json.loads(line)["question"] for line in (data_directory / name).read_bytes().splitlines()]
    for name in ("train", "dev"):
        for row in json.loads((data_directory / f"strategyqa/{name}.json").read_bytes()):
            texts += [row["question"], *row["facts"]]
    return list(dict.fromkeys(texts))


class Workload:
    """The input files that the processes share."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.vectors = np.load(directory / "vectors.npy", mmap_mode="r")
        self.queries = np.load(directory / "queries.npy")
        self.kth_scores = np.load(directory / "fifth.npy")
        self.texts = json.loads((directory / "texts.json").read_text())

    @staticmethod
    def write_files(directory: Path, texts: list[str], embeddings: np.ndarray, size: int) -> int:
        """Returns the count of real entries. The first `QUERY_COUNT` held-out texts are reserved for tuning."""
        rng = np.random.default_rng(0)
        order = rng.permutation(len(texts))
        queries, text_indices = embeddings[order[QUERY_COUNT : 2 * QUERY_COUNT]], order[2 * QUERY_COUNT :][:size]
        real_vectors, permutation = embeddings[text_indices], rng.permutation(size)
        vectors = np.lib.format.open_memmap(directory / "vectors.npy", "w+", np.float32, (size, real_vectors.shape[1]))
        top_scores = np.full((QUERY_COUNT, K), -np.inf, np.float32)
        for start in range(0, size, 20_000):
            batch_indices = permutation[start : start + 20_000]
            first, second = real_vectors[rng.integers(len(real_vectors), size=(2, len(batch_indices)))]
            batch = first + rng.uniform(0.3, 1, (len(batch_indices), 1)).astype(np.float32) * second
            batch[batch_indices < len(real_vectors)] = real_vectors[batch_indices[batch_indices < len(real_vectors)]]
            vectors[start : start + len(batch_indices)] = batch = batch / np.linalg.norm(batch, axis=1, keepdims=True)
            top_scores = np.partition(np.hstack([top_scores, queries @ batch.T]), -K, axis=1)[:, -K:]
        vectors.flush()
        np.save(directory / "queries.npy", queries)
        np.save(directory / "fifth.npy", top_scores.min(axis=1))
        (directory / "texts.json").write_text(json.dumps([texts[index] for index in text_indices]))
        return len(real_vectors)

    def get_text(self, row: int) -> str:
        return self.texts[row % len(self.texts)]

    def list_query_batches(self) -> list[np.ndarray]:
        return [self.queries[start : start + QUERY_BATCH_SIZE] for start in range(0, QUERY_COUNT, QUERY_BATCH_SIZE)]

    def compute_recall(self, result_ids: list[list[int]]) -> float:
        """A result counts if it scores as high as the K-th exact result, since some texts have equal embeddings."""
        rows = zip(result_ids, self.queries, self.kth_scores, strict=True)
        return sum(
            int((self.vectors[sorted(set(ids))] @ query >= kth_score - 1e-5).sum()) for ids, query, kth_score in rows
        ) / (K * QUERY_COUNT)


async def search_bank(bank: Any, workload: Workload) -> dict[str, Any]:
    from latenthive.protocols.reads import Query

    for _ in range(2):  # The first pass warms up.
        start_time = time.perf_counter()
        responses = [
            (await bank.search([Query("", K)] * len(batch), batch))[0] for batch in workload.list_query_batches()
        ]
        rate = QUERY_COUNT / (time.perf_counter() - start_time)
    return {
        "queries_per_s": rate,
        "ids": [[int(hit.entry.task_id) for hit in hits] for batch_hits in responses for hits in batch_hits],
    }


async def measure_search(bank: Any, workload: Workload) -> dict[str, float]:
    result = await search_bank(bank, workload)
    return {"queries_per_s": result["queries_per_s"], "recall": workload.compute_recall(result["ids"])}


async def fill_bank(workload: Workload) -> None:
    """Ingest time includes building and saving the index. The last 1% is added afterwards, for a restart to replay."""
    from latenthive.memory_hierarchy.bank.admin.local import build_indexes, open_local_bank
    from latenthive.memory_hierarchy.bank.manifest import open_manifest
    from latenthive.memory_hierarchy.bank.settings import BankSettings
    from latenthive.protocols.codec import compute_entry_id
    from latenthive.protocols.entries import SUCCESSES, Entry, Provenance
    from latenthive.protocols.trajectories import Trajectory

    settings, provenance = BankSettings(), Provenance("benchmark", "", time.time(), origin="demonstration")
    size, dimensions = workload.vectors.shape

    def make_entry(row: int) -> Entry:
        trajectory = Trajectory(str(row), workload.get_text(row), "answer")
        content = "default", SUCCESSES, trajectory.task, trajectory.task_id, trajectory, ""
        return Entry(compute_entry_id(*content), *content, provenance)

    async def write_entries(first: int, end: int) -> None:
        for start in range(first, end, WRITE_BATCH_SIZE):
            stop = min(start + WRITE_BATCH_SIZE, end)
            await bank.add([make_entry(row) for row in range(start, stop)], workload.vectors[start:stop])

    open_manifest(workload.directory / "bank", EMBEDDER, dimensions, settings)
    async with open_local_bank(workload.directory / "bank", settings) as bank:
        start_time = time.perf_counter()
        await write_entries(0, size - size // 100)
        write_seconds = time.perf_counter() - start_time
        await build_indexes(bank, settings)
        await write_entries(size - size // 100, size)
        ingest_seconds = time.perf_counter() - start_time
        assert (await bank.get_stats()).searchable_count == size
        result = {
            "ingest_per_s": size / ingest_seconds,
            "writing_seconds": write_seconds,
            "ingest_seconds": ingest_seconds,
        }
        print(json.dumps(result | await measure_search(bank, workload)), flush=True)
        os._exit(0)  # Simulates a crash: nothing is closed.


async def restart_bank(workload: Workload) -> None:
    from latenthive.memory_hierarchy.bank.admin.local import open_local_bank
    from latenthive.memory_hierarchy.bank.settings import BankSettings
    from latenthive.protocols.reads import Query

    async with open_local_bank(workload.directory / "bank", BankSettings()) as bank:
        await bank.search([Query("", K)], workload.queries[:1])
        first_response_time = time.time()
        result_ids = (await search_bank(bank, workload))["ids"]
        # Before the recall maps the workload's vectors. Not getrusage, whose peak a process inherits from its parent.
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
        result = {
            "answered": first_response_time,
            "gigabytes": int(peak.split()[1]) * 1024 / 1e9,
            "recall": workload.compute_recall(result_ids),
        }
        print(json.dumps(result), flush=True)
        os._exit(0)


async def measure_lower_recalls(workload: Workload) -> None:
    """The same bank, tuned for less recall than the default."""
    from latenthive.memory_hierarchy.bank.admin.local import build_indexes, open_local_bank
    from latenthive.memory_hierarchy.bank.index.settings import IndexSettings
    from latenthive.memory_hierarchy.bank.settings import BankSettings

    curve = []
    for recall in LOWER_RECALLS:
        settings = BankSettings(index=IndexSettings(recall=recall))
        async with open_local_bank(workload.directory / "bank", settings) as bank:
            await build_indexes(bank, settings)
            curve.append({"bank.index.recall": recall} | await measure_search(bank, workload))
    print(json.dumps({"curve": curve}))


def run_chroma(workload: Workload, target_recall: float) -> None:
    """Measures Chroma's default index with increasing ef_search until it reaches `target_recall`."""
    import chromadb

    def open_collection() -> Any:
        chromadb.api.client.SharedSystemClient.clear_system_cache()  # An open index keeps its old ef_search.
        client = chromadb.PersistentClient(workload.directory / "chroma", chromadb.Settings(anonymized_telemetry=False))
        return client.get_or_create_collection("bank", configuration={"hnsw": {"space": "ip"}}, embedding_function=None)

    collection, size = open_collection(), len(workload.vectors)
    start_time = time.perf_counter()
    for start in range(0, size, WRITE_BATCH_SIZE):
        rows = range(start, min(start + WRITE_BATCH_SIZE, size))
        vectors = np.array(workload.vectors[rows.start : rows.stop])
        collection.add([str(row) for row in rows], vectors, documents=[workload.get_text(row) for row in rows])
    ingest_seconds = time.perf_counter() - start_time
    assert collection.count() == size
    curve = []
    for ef_search in CHROMA_EF_SEARCH_VALUES:
        collection.modify(configuration={"hnsw": {"ef_search": ef_search}})
        collection = open_collection()
        collection.query(workload.queries[: 4 * QUERY_BATCH_SIZE], n_results=K)
        start_time = time.perf_counter()
        responses = [
            collection.query(batch, n_results=K, include=["documents", "distances"])
            for batch in workload.list_query_batches()
        ]
        rate = QUERY_COUNT / (time.perf_counter() - start_time)
        result_ids = [[int(id) for id in ids] for response in responses for ids in response["ids"]]
        curve.append({"ef_search": ef_search, "queries_per_s": rate, "recall": workload.compute_recall(result_ids)})
        if curve[-1]["recall"] >= target_recall:
            break
    print(json.dumps({"version": chromadb.__version__, "ingest_per_s": size / ingest_seconds, "curve": curve}))


def run_child_process(python: str, *arguments: Any) -> dict[str, Any]:
    command = [python, __file__, "--child", *map(str, arguments)]
    environment = os.environ | (
        {"ANONYMIZED_TELEMETRY": "False"} if arguments[0] == "chroma" else {"OMP_NUM_THREADS": "1"}
    )
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=1800).stdout)


def evict_from_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_stores(directory: Path, size: int, chroma_python: str | None) -> dict[str, Any]:
    bank_result = run_child_process(sys.executable, "fill", directory)
    evict_from_page_cache(directory / "bank")
    start_time = time.time()
    restart = run_child_process(sys.executable, "restart", directory)
    restart["seconds"] = restart.pop("answered") - start_time
    row: dict[str, Any] = {"bank": bank_result, "restart": restart}
    targets_met = {
        "recall": min(bank_result["recall"], restart["recall"]) >= TARGETS["recall"],
        "restart": restart["seconds"] <= TARGETS["restart_seconds"],
        "memory": restart["gigabytes"] < TARGETS["restart_gigabytes"],
    }
    if chroma_python and size <= CHROMA_MAX_ENTRIES:
        row["chroma"] = chroma = run_child_process(chroma_python, "chroma", directory, bank_result["recall"])
        row["lower_recall"] = run_child_process(sys.executable, "relax", directory)["curve"]
        for point in (bank_result, *row["lower_recall"]):
            # In Chroma's favour: its last setting whose recall is not above the bank's.
            chroma_point = next(
                (p for p in reversed(chroma["curve"]) if p["recall"] <= point["recall"]), chroma["curve"][0]
            )
            point["times_chroma"] = point["queries_per_s"] / chroma_point["queries_per_s"]
        row["ratios"] = ratios = {
            "ingest": bank_result["ingest_per_s"] / chroma["ingest_per_s"],
            "search": bank_result["times_chroma"],
        }
        targets_met |= {name: ratio >= TARGETS[name] for name, ratio in ratios.items()}
    return row | {"targets_met": targets_met}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--chroma-python", help="a Python that has chromadb; without it, there is no comparison")
    parser.add_argument("--scratch", type=Path, default=Path("runs/bank-benchmark"), help="on a disk with 7 GB free")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        role, directory, *rest = arguments.child
        if role == "chroma":
            return run_chroma(Workload(Path(directory)), float(rest[0]))
        return asyncio.run(
            {"fill": fill_bank, "restart": restart_bank, "relax": measure_lower_recalls}[role](
                Workload(Path(directory))
            )
        )
    if not os.environ.get("LATENTHIVE_DATA"):
        parser.error("set LATENTHIVE_DATA to the directory that contains banking77, popqa, triviaqa and strategyqa")

    texts = read_texts(Path(os.environ["LATENTHIVE_DATA"]))
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    cache = arguments.scratch / f"{hashlib.sha256(json.dumps([EMBEDDER, texts]).encode()).hexdigest()[:16]}.npy"
    if not cache.exists():
        from latenthive.memory_hierarchy.models.embedding import Embedder

        print(f"Embedding {len(texts):,} texts, once.", file=sys.stderr)
        np.save(cache, Embedder(EMBEDDER).embed_texts(texts))
    has_missed_target = False
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as directory:
            real_count = Workload.write_files(Path(directory), texts, np.load(cache), size)
            row = {"entries": size, "real_entries": real_count} | measure_stores(
                Path(directory), size, arguments.chroma_python
            )
        print(json.dumps(row, indent=2), flush=True)
        has_missed_target |= not all(row["targets_met"].values())
    sys.exit(has_missed_target)


if __name__ == "__main__":
    main()
