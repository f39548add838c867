import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import transformers
from fakes import open_fake_memory
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from latenthive.actors.tasks.base import task_id
from latenthive.memory_hierarchy.models.embedding import Embedder
from latenthive.protocols.access import OWNER
from latenthive.protocols.errors import InputError
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Trajectory

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Where is my card?",
    "",
    "  ÄÖÜ 你好 🙂\n",
    "Where is my card?",
    "word " * 2000,
    "a [SEP] b",
    "Who am I, then?",
]


@pytest.fixture(scope="module")
def embedder():
    return Embedder(MINILM, "cpu")


def test_vectors_match_sentence_transformers(embedder):
    expected = SentenceTransformer(MINILM, device="cpu", local_files_only=True).encode(TEXTS)
    np.testing.assert_allclose(Embedder(MINILM, "cpu", version=1).embed_texts(TEXTS), expected, atol=1e-5)
    vectors = embedder.embed_texts(TEXTS)
    assert vectors.dtype == np.float32 and embedder.dimensions == 384
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    is_equal = np.abs(vectors - expected).max(axis=1) < 1e-5
    assert [TEXTS[index][:4] for index in np.flatnonzero(~is_equal)] == ["  ÄÖ", "word"]


def test_vector_is_independent_of_batch(embedder):
    texts = [f"question {'number ' * (n % 9)}{n}" for n in range(80)]
    batch_vectors = embedder.embed_texts(texts)
    for row in (0, 17, 79):
        np.testing.assert_allclose(embedder.embed_texts([texts[row]])[0], batch_vectors[row], atol=1e-5)
    assert embedder.embed_texts([]).shape == (0, 384)


@pytest.mark.parametrize("pooling", ["cls", "max"])
def test_other_pooling_modes_match_sentence_transformers(pooling, tmp_path):
    transformers.AutoTokenizer.from_pretrained(MINILM, local_files_only=True).save_pretrained(tmp_path / "bert")
    config = transformers.BertConfig(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    model = SentenceTransformer(modules=[Transformer(str(tmp_path / "bert")), Pooling(16, pooling)], device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    vectors = Embedder(str(tmp_path / "model"), "cpu", version=1).embed_texts(TEXTS)
    np.testing.assert_allclose(vectors, model.encode(TEXTS, normalize_embeddings=True), atol=1e-5)


def test_missing_model_error_names_the_setting(tmp_path):
    for name in (str(tmp_path / "absent"), str(tmp_path), ""):
        with pytest.raises(InputError, match=r"memory\.embedder"):
            Embedder(name)


def test_empty_and_malformed_texts_get_unit_vectors(embedder, tiny_embedder):
    for model in (embedder, Embedder(str(tiny_embedder), "cpu")):
        np.testing.assert_allclose(np.linalg.norm(model.embed_texts(["", "\ud800", "\0"]), axis=1), 1, atol=1e-5)


def test_embedder_with_missing_weights_is_rejected(tiny_embedder, tmp_path):
    path = shutil.copytree(tiny_embedder, tmp_path / "compiled") / "model.safetensors"
    weights = {f"_orig_mod.{name}": weight.copy() for name, weight in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(weights, path, {"format": "pt"})
    with pytest.raises(InputError, match=r"compiled lacks the weight embeddings\."):
        Embedder(str(path.parent), "cpu")


CASES = list(map(json.loads, (Path(__file__).parents[1] / "cases" / "memory.jsonl").read_text().splitlines()))
RULES = "".join(
    f"Rule {n}: clerks at window {n} must stay polite and record each visit in the ledger. " for n in range(30)
)
ANSWERS = {"I lost my library card.": "cards", "The lift is broken.": "repairs", "Can I renew a novel?": "loans"}
PARAPHRASES = {
    "My card has gone missing.": "cards",
    "The elevator does not work.": "repairs",
    "Extend my book loan.": "loans",
}
CASES += [
    {
        "kind": f"paraphrase {name} a long template",
        "writes": [{template.format(task): answer for task, answer in ANSWERS.items()}],
        "asks": [(template.format(task), answer) for task, answer in PARAPHRASES.items()],
    }
    for name, template in {"after": RULES + "{}", "before": "{} " + RULES, "inside": RULES + "{} " + RULES}.items()
]
CASES.append(
    {
        "kind": "paraphrase in Thai and Chinese",
        "writes": [{"ลืมรหัสผ่านต้องทำอย่างไร": "a", "ค่าส่งสินค้าเท่าไร": "b", "退款进度查询": "c", "快递丢件赔偿": "d"}],
        "asks": [("ฉันลืมรหัสผ่าน", "a"), ("ค่าส่งแพงไหม", "b"), ("查询我的退款", "c"), ("快递丢了怎么赔", "d")],
    }
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
async def test_search_case_finds_its_answer(case, embedder, tmp_path):
    async def embed(texts):
        return embedder.embed_texts(texts)

    embed.dimensions = embedder.dimensions
    async with open_fake_memory(tmp_path, embed=embed) as memory:
        session = memory.session(OWNER)
        for answers in case["writes"]:
            await session.remember([Trajectory(task_id(task), task, answer) for task, answer in answers.items()])
        for task, answer in case["asks"]:
            hits = (await session.retrieve(Query(task, 5 if case["kind"] == "near duplicates" else 1))).hits
            assert answer in [hit.entry.trajectory.answer for hit in hits], task[-60:]
