"""Features of words, from the frozen model's token embeddings. No layer of the model runs."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, layer_norm

from ...models.tokenization import PlainTokenizer
from ..network import sample_embeddings


class WordEncoder:
    def __init__(self, embedding_table: Tensor, tokenizer: PlainTokenizer) -> None:
        self.feature_size = embedding_table.shape[1]
        self._embedding_table = embedding_table.detach()
        self._mean = torch.from_numpy(sample_embeddings(self._embedding_table).mean(axis=0)).to(embedding_table.device)
        self._encode_ids = lru_cache(maxsize=1 << 14)(tokenizer.encode_ids)

    def encode_words(self, words: Sequence[str]) -> Tensor:
        """[words, feature_size]: the normalised mean embedding of each word's tokens, as spelt in running text."""
        token_ids = [self._encode_ids(" " + word[:64].lower().replace("_", " ")) for word in words]
        ids, offsets = (
            torch.tensor(list(values), device=self._mean.device)
            for values in (chain.from_iterable(token_ids), accumulate(map(len, token_ids[:-1]), initial=0))
        )
        means = embedding_bag(ids, self._embedding_table, offsets).float()
        return layer_norm(means - self._mean, (self.feature_size,))
