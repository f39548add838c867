"""The plain baseline: one process, one search and one full-depth composer pass per sample and role, then `generate`."""

import asyncio
import time
from collections.abc import Sequence

import faiss
import torch
from baseline import generate_replies
from sentence_transformers import SentenceTransformer
from torch.nn.utils.rnn import pad_sequence

from latenthive.actors.engine.chat import ChatFormat
from latenthive.actors.episodes import run_episode
from latenthive.actors.tasks.base import Task
from latenthive.actors.teams.registry import make_team
from latenthive.actors.turn_executor import append_caption
from latenthive.cluster.config import Config
from latenthive.memory_hierarchy.batching import Batcher
from latenthive.memory_hierarchy.composer.composer import Composer
from latenthive.memory_hierarchy.models.backbone import load_backbone, load_tokenizer
from latenthive.protocols.episode_records import Spoken, TurnRequest
from latenthive.protocols.generation import Completion, Prompt, Sampling
from latenthive.protocols.latents import ComposerInput, ComposerRequest, Latents, Source
from latenthive.protocols.versions import CausalToken

Turn = tuple[Task, TurnRequest, int]
"""The task, the turn request and the reply length in tokens."""


class PlainRollouts:
    """Its composer has no adapters, which only makes it faster than the paper's."""

    def __init__(self, config: Config, bank: Sequence[Task]) -> None:
        self._model = load_backbone(config.model)
        self._chat = ChatFormat(load_tokenizer(config.model.name))
        self._tokenize = Composer(config.model, config.composer, 0).tokenize
        self._embedder = SentenceTransformer(config.memory.embedder)
        self._bank = bank
        vectors = self._embedder.encode([task.question for task in bank], normalize_embeddings=True)
        self._index = faiss.IndexFlatIP(vectors.shape[1])
        self._index.add(vectors)
        hidden_size, embedding_weight = self._model.config.hidden_size, self._model.get_input_embeddings().weight
        self._queries = torch.randn(config.composer.max_latents, hidden_size).to(embedding_weight)
        self._readout = torch.nn.Linear(hidden_size, hidden_size).to(embedding_weight)

    def measure_rate(
        self, config: Config, rollout_specs: Sequence[tuple[Task, int]], batch_size: int, temperature: float
    ) -> float:
        """Returns rollouts per second. Each of `rollout_specs` is a task and its reply length."""
        team = make_team(config.team.name, config.team, config.seed)

        async def generate_batch(turns: list[Turn]) -> list[Spoken]:
            completions = (
                Completion(Prompt(()), text, (), (), "stop") for text in self._generate_replies(turns, temperature)
            )
            return [Spoken(completion, None, CausalToken(), 0, Sampling(None)) for completion in completions]

        async def run_episodes() -> None:
            batcher = Batcher(generate_batch, limit=batch_size)
            await asyncio.gather(
                *(
                    run_episode(
                        task,
                        team,
                        lambda request, task=task, reply_length=reply_length: batcher((task, request, reply_length)),
                    )
                    for task, reply_length in rollout_specs
                )
            )

        started_at = time.perf_counter()
        asyncio.run(run_episodes())
        return len(rollout_specs) / (time.perf_counter() - started_at)

    @torch.inference_mode()
    def _generate_replies(self, turns: list[Turn], temperature: float) -> list[str]:
        inputs = [self._build_composer_input(task, request) for task, request, _ in turns]
        prompts = [
            self._chat.prompt(
                append_caption(request.messages), Latents(latents.numpy().tobytes(), len(latents), "user", ids)
            )
            for (_, request, _), ids, latents in zip(
                turns, inputs, self._compose_latents(inputs).float().cpu(), strict=True
            )
        ]
        replies = generate_replies(self._model, prompts, [length for *_, length in turns], len(turns), temperature)
        return [self._chat.decode(reply) for reply in replies]

    def _build_composer_input(self, task: Task, request: TurnRequest) -> ComposerInput:
        scores, rows = self._index.search(self._embedder.encode([task.question], normalize_embeddings=True), 1)
        nearest_task = self._bank[rows[0, 0]]
        source = Source(nearest_task.question, nearest_task.gold or "", float(scores[0, 0]))
        return self._tokenize(ComposerRequest(task.question, request.role.profile, (source,)))

    def _compose_latents(self, inputs: Sequence[ComposerInput]) -> torch.Tensor:
        embed, device = self._model.get_input_embeddings(), self._model.device
        rows = [
            torch.cat((embed(torch.tensor(composer_input.token_ids, device=device)), self._queries))
            for composer_input in inputs
        ]
        masks = [torch.ones(len(row), dtype=torch.long, device=device) for row in rows]
        states = self._model.base_model(
            inputs_embeds=pad_sequence(rows, batch_first=True, padding_side="left"),
            attention_mask=pad_sequence(masks, batch_first=True, padding_side="left"),
            use_cache=False,
        ).last_hidden_state
        return self._readout(states[:, -len(self._queries) :])
