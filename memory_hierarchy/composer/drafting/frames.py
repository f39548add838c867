"""Converts a draft to latents: its token embeddings, between learned vectors that tell the agent how to use it."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from ....protocols.latents import Draft
from ..network import compute_embedding_scale

MAX_SIDE_LENGTH = 4
_GAIN = 80.0
"""Scales the parameters, relative to the embeddings, so that they train fast enough at the default learning rate."""


class Frames(nn.Module):
    """One frame for a draft that is probably the reply, and one for a hint."""

    def __init__(self, embedding_table: Tensor, tokenizer: PreTrainedTokenizerFast, max_latents: int) -> None:
        super().__init__()
        self.side_length = min(MAX_SIDE_LENGTH, max_latents // 4)
        self._embedding_table = embedding_table.detach()
        self._scale = _GAIN * compute_embedding_scale(embedding_table)
        initial_ids = [
            [*before[len(before) - self.side_length :], *after[: self.side_length]]
            for before, after in _list_initial_ids(tokenizer)
        ]
        self._initial_frames = self._embedding_table[torch.tensor(initial_ids, dtype=torch.long)].float()
        self.frame_offsets = nn.Parameter(torch.zeros_like(self._initial_frames))
        self.token_offsets = nn.Parameter(self._initial_frames.new_zeros(2, embedding_table.shape[1]))

    def count_latents(self, draft: Draft) -> int:
        return len(draft.token_ids) + 2 * self.side_length if draft.token_ids else 0

    def forward(self, draft: Draft) -> Tensor:
        index = int(draft.is_hint)
        frame = self._initial_frames[index] + self._scale * self.frame_offsets[index]
        tokens = self._embedding_table[list(draft.token_ids)].float() + 0.1 * self._scale * self.token_offsets[index]
        return torch.cat([frame[: self.side_length], tokens, frame[self.side_length :]])[: self.count_latents(draft)]


def _list_initial_ids(tokenizer: PreTrainedTokenizerFast) -> list[tuple[list[int], list[int]]]:
    """The tokens before and after a draft, for each frame. An answer starts out as an earlier reply of the agent."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    turns = [{"role": "user", "content": "?"}]
    reply_header = str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
    return [
        (encode("\n\nAnswer:\n" + reply_header), encode(f"{tokenizer.eos_token}\nRepeat it.\n")),
        (encode("\n\n(An answer to another task: "), encode(")\n\nNow solve it.\n")),
    ]
