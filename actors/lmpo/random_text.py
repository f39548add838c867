"""Random replies, on which the drafting composer learns to carry text of any kind."""

import random
import string
from collections.abc import Iterator

from transformers import PreTrainedTokenizerFast

from ...memory_hierarchy.models.tokenization import find_control_ids

_WORD_COUNT = 4096
_SCRIPT_RANGES = ((0xE0, 0xF6), (0x3B1, 0x3C9), (0x430, 0x44F), (0x627, 0x63A), (0x3042, 0x3093), (0x4E00, 0x5FFF))
_PUNCTUATION = (", ", ". ", ": ", "; ", " (", ") ", ' "', '" ', "'", "-", "/", ".", "_", "=", ":", "@", "\n", " = ")


class RandomText:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        rng, control_ids = random.Random(0), find_control_ids(tokenizer)

        def iterate_words() -> Iterator[str]:
            while True:
                kind, length = rng.random(), rng.randint(1, 6)
                if kind < 0.15:
                    yield "".join(rng.choices(string.digits, k=length))
                elif kind < 0.2:
                    yield "".join(rng.choices(string.ascii_letters + string.digits, k=length))
                elif kind < 0.26:
                    first, last = rng.choice(_SCRIPT_RANGES)
                    yield "".join(chr(rng.randint(first, last)) for _ in range(length))
                # Low ids are the frequent tokens.
                elif (token_id := int(len(tokenizer) * rng.random() ** 2)) not in control_ids:
                    yield tokenizer.backend_tokenizer.decode([token_id]).strip()

        words = (word for word in iterate_words() if word and word.isprintable() and "\ufffd" not in word)
        self._words = [next(words) for _ in range(_WORD_COUNT)]

    def generate_text(self, rng: random.Random, max_words: int) -> str:
        """Short texts are likelier. Some texts repeat their phrases, as code does."""
        word_count, punctuation_rate = int((max_words + 1) ** rng.random()), rng.choice((0.0, 0.15, 0.6))
        repetition_rate, pieces = rng.choice((0.0, 0.0, 0.4)), list[str]()
        while len(pieces) < word_count:
            if pieces and rng.random() < repetition_rate:
                start = rng.randrange(len(pieces))
                pieces += pieces[start : start + rng.randint(1, 4)]
            else:
                separator = rng.choice(_PUNCTUATION) if rng.random() < punctuation_rate else " "
                pieces.append(rng.choice(self._words) + separator)
        return "".join(pieces).strip()
