"""Parity and speed on one GPU, at Qwen3-4B's shape with random weights. It downloads nothing.

python benchmarks/gpu.py [parity engine learner index] [--shape tiny]
"""

import argparse
import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from baseline import generate_replies, measure_matmul_limit
from engine import WORKLOADS, make_engine_generator, time_workload

from latenthive.actors.engine.engine import Engine
from latenthive.actors.engine.settings import EngineSettings
from latenthive.actors.lmpo.settings import LmpoSettings, WarmStartSettings
from latenthive.actors.lmpo.trainer import Trainer
from latenthive.memory_hierarchy.composer.settings import ComposerSettings
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.protocols.generation import Completion, Message, Prompt
from latenthive.protocols.latents import ComposerRequest, Source
from latenthive.protocols.rollouts import Example, Group, Sample

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from engine_reference import make_fixed_length_sampling, make_random_latents, run_requests
from naive_lmpo import compute_naive_logprobs, run_naive_backward
from tiny_models import make_tiny_tokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REPEAT_COUNT = 3
SHAPE_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"qwen3-4b": (151936, 2560, 9728, 36, 32), "tiny": (1024, 64, 128, 2, 8)}
COMPOSERS = {
    "grounded": ComposerSettings(readout="grounded"),
    "paper": ComposerSettings(readout="projection", layers=256),
}
rng = random.Random(0)


def save_random_model(directory: str, shape: str) -> ModelSettings:
    dimensions = dict(zip(SHAPE_FIELDS, SHAPES[shape], strict=True))
    tokenizer = make_tiny_tokenizer(dimensions["vocab_size"])
    config = transformers.Qwen3Config(
        **dimensions,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return ModelSettings(name=directory, device=DEVICE)


def measure_seconds(function: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def draw_text(length: int) -> str:
    return "".join(rng.choices("abcdefghijklmnop ", k=length))


def check_parity(settings: ModelSettings) -> None:
    """Exits if the engine is over 1.5 times as far from float32 as transformers is in the engine's dtype."""
    model, reference = load_backbone(settings), load_backbone(settings.model_copy(update={"dtype": "float32"}))
    token_ids, width = range(100, model.config.vocab_size), model.config.hidden_size
    system = tuple(rng.choices(token_ids, k=130))
    texts = [system + tuple(rng.choices(token_ids, k=length)) for length in (5, 40, 300, 3000)]
    prompts = [
        Prompt(ids, make_random_latents(len(ids), 8, width=width), len(ids) - 4) for ids in texts for _ in range(4)
    ]

    @torch.no_grad()
    def score_replies(scorer: torch.nn.Module, completions: list[Completion]) -> torch.Tensor:
        def score_reply(prompt: Prompt, reply_ids: tuple[int, ...]) -> torch.Tensor:
            latents = torch.tensor(np.frombuffer(prompt.latents.data, "<f4"), device=DEVICE).view(8, -1)
            return compute_naive_logprobs(scorer, latents, prompt, reply_ids, 1.0)

        return torch.cat([score_reply(c.prompt, c.reply_ids) for c in completions]).cpu()

    for path in ("fused", "plain"):
        engine = Engine(settings, EngineSettings(kv_memory_mb=2048, fused_kernels=path == "fused"))
        completions = run_requests(
            engine, [(p, make_fixed_length_sampling(24, temperature=1.0, seed=i)) for i, p in enumerate(prompts)]
        )
        expected = score_replies(reference, completions)
        gap = (torch.tensor([logprob for c in completions for logprob in c.logprobs]) - expected).abs().mean()
        transformers_gap = (score_replies(model, completions) - expected).abs().mean()
        print(f"{path}: mean log-probability gap to float32 {gap:.4f}; transformers' own {transformers_gap:.4f}")
        if engine.warning or not gap <= 1.5 * transformers_gap + 1e-4:
            sys.exit(f"The {path} path failed. {engine.warning}")


def time_engine(settings: ModelSettings) -> None:
    model = load_backbone(settings)
    source = torch.randn(1 << 29 if DEVICE == "cuda" else 1 << 20, device=DEVICE)
    bandwidth = 2 * source.nbytes / min(measure_seconds(source.clone) for _ in range(10))
    weight_bytes, flops = sum(weight.nbytes for weight in model.parameters()), measure_matmul_limit(device=DEVICE)
    print(f"copy {bandwidth / 1e12:.2f} TB/s, matrix products {flops / 1e12:.0f} TFLOP/s")
    engines = {}
    for path in ("fused", "plain"):
        start_time = time.perf_counter()
        engines[path] = Engine(settings, EngineSettings(kv_memory_mb=8192, fused_kernels=path == "fused"))
        print(f"{path} start-up {time.perf_counter() - start_time:.1f} s")
    torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles for each new length, which slows transformers.
    for name, workload in WORKLOADS.items():
        generators = {path: make_engine_generator(engine, workload.temperature) for path, engine in engines.items()}
        generators["transformers"] = partial(generate_replies, model, batch_size=128, temperature=workload.temperature)
        steps_before, seeds = engines["fused"].stats().steps, [rng.getrandbits(32) for _ in range(REPEAT_COUNT)]
        seconds = {
            path: statistics.median(time_workload(workload, settings, generate_batch, seed)[0] for seed in seeds)
            for path, generate_batch in generators.items()
        }
        min_seconds = (engines["fused"].stats().steps - steps_before) / REPEAT_COUNT * weight_bytes / bandwidth
        ratios = ", ".join(f"{path} {seconds[path] / seconds['fused']:.1f}x" for path in ("plain", "transformers"))
        print(
            f"{name}: fused {seconds['fused']:.3f} s, {seconds['fused'] / min_seconds:.2f}x the bandwidth floor; "
            f"{ratios}"
        )


def time_learner(settings: ModelSettings, preset: str) -> None:
    lmpo = LmpoSettings(warmup=0)
    trainer = Trainer(settings, COMPOSERS[preset], WarmStartSettings(), lmpo, 0)
    engine, composer = Engine(settings, EngineSettings(kv_memory_mb=2048)), trainer.composer
    systems = [Message("system", draw_text(130)) for _ in range(2)]

    def draw_request() -> ComposerRequest:
        return ComposerRequest(draw_text(16), "role", tuple(Source(draw_text(16), draw_text(6), 0.7) for _ in range(5)))

    def sample_group() -> Group:
        task, runs = draw_text(16), [[] for _ in range(8)]
        for system in systems:
            (latents,) = composer.compose([draw_request()])
            texts = [task + "".join(draw_text(32) for _ in turns) for turns in runs]
            prompts = [engine.chat.prompt([system, Message("user", text)], latents) for text in texts]
            requests = [
                (prompt, make_fixed_length_sampling(32, temperature=1.0, seed=rng.getrandbits(32)))
                for prompt in prompts
            ]
            for turns, completion in zip(runs, run_requests(engine, requests), strict=True):
                turns.append(completion)
        return Group(task, 0, 1.0, tuple(Sample(float(index % 2), tuple(turns)) for index, turns in enumerate(runs)))

    def measure_median(function: Callable[[], object]) -> float:
        return statistics.median(measure_seconds(function) for _ in range(REPEAT_COUNT))

    single, batch = (measure_median(lambda n=n: composer.compose([draw_request() for _ in range(n)])) for n in (1, 64))
    print(f"{preset} composer: {1000 * single:.0f} ms for one request, {1000 * batch:.0f} ms for 64")
    step_seconds = []
    for step in range(REPEAT_COUNT):
        groups = [sample_group() for _ in range(4)]
        metrics = trainer.run_lmpo_step(groups, step)
        step_seconds.append(metrics.seconds)
    naive_seconds = measure_seconds(lambda: run_naive_backward(trainer.backbone, composer, groups, lmpo.clip))
    median = statistics.median(step_seconds)
    print(
        f"{preset} LMPO step: {median:.2f} s; one pass per turn {naive_seconds / median:.1f}x; "
        f"at lag 0, largest log-probability gap {metrics.max_logprob_gap:.3f}, clipped {metrics.clipped_share:.3f}"
    )
    examples = [Example((Message("user", draw_text(30)),), draw_request(), draw_text(8)) for _ in range(4)]
    print(f"{preset} warm-start step: {measure_median(lambda: trainer.run_warm_start_step(examples, 0)):.2f} s")
    if DEVICE == "cuda":
        prompt = Prompt(tuple(range(100, 300)), composer.compose([draw_request()])[0], 190)
        replies = [tuple(rng.choices(range(100, 1000), k=4096)) for _ in range(2)]
        samples = [
            Sample(i, (Completion(prompt, "", ids, (-12.0,) * 4096, "length"),)) for i, ids in enumerate(replies)
        ]
        torch.cuda.reset_peak_memory_stats()
        baseline_bytes = torch.cuda.memory_allocated()
        seconds = trainer.run_lmpo_step([Group("long", 0, 1.0, tuple(samples))], 0).seconds
        gibibytes = (torch.cuda.max_memory_allocated() - baseline_bytes) / 2**30
        print(f"{preset} LMPO step on two replies of 4,096 tokens: {seconds:.2f} s, {gibibytes:.1f} GiB of activations")


def time_index() -> None:
    from latenthive.memory_hierarchy.bank.index.settings import IndexSettings
    from latenthive.memory_hierarchy.bank.index.vector_index import VectorIndex

    centers = torch.randn(2000, 384, device=DEVICE)

    def draw_vectors(count: int) -> torch.Tensor:
        noise = 0.8 * torch.randn(count, 384, device=DEVICE)
        return torch.nn.functional.normalize(centers[torch.randint(2000, (count,))] + noise)

    def measure_rates(search: Callable[[np.ndarray], object]) -> str:
        single = measure_seconds(lambda: [search(query[None]) for query in queries])
        batched = statistics.median(measure_seconds(lambda: search(queries)) for _ in range(5))
        return f"{len(queries) / single:,.0f} queries/s singly, {len(queries) / batched:,.0f} in batches of 256"

    def search_with_torch(vectors: torch.Tensor, batch: np.ndarray) -> np.ndarray:
        return (torch.from_numpy(batch).to(DEVICE) @ vectors.T).topk(5).indices.cpu().numpy()

    queries = draw_vectors(256).cpu().numpy()
    for entry_count in (100_000, 1_000_000) if DEVICE == "cuda" else (3000,):
        vectors = draw_vectors(entry_count)
        expected = search_with_torch(vectors, queries)
        print(f"{entry_count:,} entries, a torch product: {measure_rates(partial(search_with_torch, vectors))}")
        for device in dict.fromkeys((DEVICE, "cpu") if entry_count <= 100_000 else (DEVICE,)):
            index = VectorIndex(384, IndexSettings(device=device))
            index.add(np.arange(entry_count), vectors.cpu().numpy())
            index.wait_until_built()
            recall = (index.search(queries, 5)[1][:, :, None] == expected[:, None]).any(1).mean()
            print(f"  index on {device}: recall {recall:.3f}, {measure_rates(partial(index.search, k=5))}")
            index.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=("parity", "engine", "learner", "index"))
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-4b", help="`tiny` also runs on a CPU")
    options = parser.parse_args()
    if DEVICE != "cuda" and options.shape != "tiny":
        sys.exit("torch finds no GPU. Check the driver with nvidia-smi, or pass --shape tiny.")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        settings = save_random_model(directory, options.shape)
        sections = [
            ("parity", partial(check_parity, settings)),
            ("engine", partial(time_engine, settings)),
            *(("learner", partial(time_learner, settings, preset)) for preset in COMPOSERS),
            ("index", time_index),
        ]
        for name, run_section in sections:
            if name in (options.sections or (name,)):
                print(f"[{name}: {measure_seconds(run_section):.0f} s]", flush=True)
                gc.collect()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
