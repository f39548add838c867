"""Questions for which agents may first run BM25 searches over a local corpus."""

import asyncio
import re
import threading
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from ...memory_hierarchy.io.tables import read_table
from ...protocols.errors import InputError
from .base import Environment, Outcome
from .questions import Question
from .replies import strip_reasoning

DEFAULT_MAX_STEPS = 5
MAX_PASSAGES = 3
MAX_PASSAGE_CHARACTERS = 1000
_TEXT_COLUMNS = ("text", "contents", "content", "passage", "facts")
_TAG = re.compile(r"<(search|answer)>(.*?)(?:</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_THINK_BLOCK = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL | re.IGNORECASE)
# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Hangul (whose particles attach to words without a space).
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003134f]+"
)


class Corpus:
    def __init__(self, source: str) -> None:
        import bm25s

        self._passages = _read_passages(source)
        self._index = bm25s.BM25()
        self._index.index([_extract_terms(passage) for passage in self._passages], show_progress=False)

    def search_passages(self, query: str) -> list[str]:
        """The best passages that share a word with the query."""
        if not (terms := _extract_terms(query[:MAX_PASSAGE_CHARACTERS])):
            return []
        indices, scores = self._index.retrieve([terms], k=min(MAX_PASSAGES, len(self._passages)), show_progress=False)
        return [self._passages[index] for index, score in zip(indices[0], scores[0], strict=True) if score > 0]


def _extract_terms(text: str) -> list[str]:
    """Words; in a script without spaces, each character and each pair of adjacent characters."""
    text = text.casefold()
    terms = re.findall(r"\w+", _UNSPACED.sub(" ", text))
    for segment in _UNSPACED.findall(text):
        terms += [*segment, *map("".join, pairwise(segment))]
    return terms


def _read_passages(source: str) -> list[str]:
    table = read_table(source, lambda names: any(name in names for name in _TEXT_COLUMNS))
    column = next((name for name in _TEXT_COLUMNS if name in table.rows[0]), None)
    if column is None:
        raise InputError(f"The corpus {source} needs a column of passages, named one of: {', '.join(_TEXT_COLUMNS)}.")
    passages = []
    for index, row in enumerate(table.rows):
        texts = row[column] if isinstance(row.get(column), list) else [table.get_text(index, column)]
        passages += [f"{row['title']}: {text}" if row.get("title") else str(text) for text in texts]
    if not any(map(_extract_terms, passages)):
        raise InputError(f"The corpus {source} has no words in {column!r}.")
    return list(dict.fromkeys(passages))


_corpus_lock = threading.Lock()


def open_corpus(source: str) -> Corpus:
    """Each process indexes a corpus once, so that tasks store only its source name."""
    path = Path(source)
    with _corpus_lock:
        return _load_cached_corpus(source, path.stat().st_mtime_ns if path.is_file() else 0)


@lru_cache(maxsize=2)
def _load_cached_corpus(source: str, mtime_ns: int) -> Corpus:
    return Corpus(source)


@dataclass(frozen=True, slots=True)
class SearchQuestion:
    base_question: Question
    corpus: str
    max_steps: int = DEFAULT_MAX_STEPS

    @property
    def id(self) -> str:
        return self.base_question.id

    @property
    def question(self) -> str:
        return self.base_question.question

    @property
    def instructions(self) -> str:
        reply_format = "Reply <search>words</search> to look something up, or <answer>your answer</answer> to finish."
        return f"{reply_format} {self.base_question.instructions}".strip()

    @property
    def gold(self) -> str:
        return self.base_question.gold

    def start(self) -> Environment:
        return _SearchEnvironment(self)


@dataclass(slots=True)
class _SearchEnvironment:
    task: SearchQuestion
    step_count: int = 0

    async def step(self, action: str) -> Outcome:
        self.step_count += 1
        action = strip_reasoning(_THINK_BLOCK.sub("", action))
        tag = _TAG.search(action)
        if tag is None or tag[1].lower() == "answer":
            return await self.task.base_question.step(tag[2] if tag else action)
        if self.step_count >= self.task.max_steps:
            return Outcome("No steps are left.")
        passages = await asyncio.to_thread(lambda: open_corpus(self.task.corpus).search_passages(tag[2]))
        lines = [f"[{rank}] {passage[:MAX_PASSAGE_CHARACTERS]}" for rank, passage in enumerate(passages, 1)]
        return Outcome("\n".join(lines) or "Nothing was found.", done=False)
