"""Compatibility with third-party tokenizers, chat templates and model directories."""

import pytest
import torch
import transformers
from engine_reference import make_fixed_length_sampling, run_requests, start_engine
from lmpo_helpers import make_composer_request, make_trainer
from peft import LoraConfig, get_peft_model
from tiny_models import CHATML, make_tiny_tokenizer, save_tiny_model
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from latenthive.actors.engine.chat import ChatFormat
from latenthive.memory_hierarchy.model_settings import ModelSettings
from latenthive.memory_hierarchy.models.backbone import load_backbone
from latenthive.protocols.errors import InputError
from latenthive.protocols.generation import Message
from latenthive.protocols.rollouts import Group, Sample

ZEPHYR = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"  # noqa: E501
INSTRUCT = "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + '</s>' }}{% endfor %}"  # noqa: E501


def make_sentencepiece_tokenizer(template, is_legacy):
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁o", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("▁", "o")]))
    if is_legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(tokens[:3])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize(("template", "expected"), [(ZEPHYR, ["o", "k", "</s>"]), (INSTRUCT, ["▁o", "k", "</s>"])])
def test_sentencepiece_leading_space_matches_template(template, expected, is_legacy):
    chat = ChatFormat(make_sentencepiece_tokenizer(template, is_legacy))
    assert chat.tokenizer.convert_ids_to_tokens(list(chat.encode_reply("ok"))) == expected
    assert "Price:<s>40</s>30" in chat.decode(chat.prompt([Message("user", "Price:<s>40</s>30")]).token_ids)


@pytest.mark.parametrize(
    "loop",
    [
        "{% for m in messages if m.role != 'system' %}",
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}",
    ],
)
def test_system_message_is_merged_if_template_has_no_system_role(loop):
    tokenizer = make_tiny_tokenizer()
    tokenizer.chat_template = CHATML.replace("{% for m in messages %}", loop)
    chat = ChatFormat(tokenizer)
    prompt = chat.prompt([Message("system", "Reply in French."), Message("user", "Name a river.")])
    assert chat.decode(prompt.token_ids) == "user\nReply in French.\n\nName a river.\nassistant\n"


def test_template_that_omits_message_is_rejected():
    tokenizer = make_tiny_tokenizer()
    tokenizer.chat_template = CHATML.replace("in messages", "in messages[-2:]")
    with pytest.raises(InputError, match="omits a message with role=user"):
        ChatFormat(tokenizer).prompt([Message("user", "a"), Message("assistant", "b"), Message("user", "c")])


def test_added_words_keep_their_ids():
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_tokens(["hydroxyzine", "nephrostomy"])
    chat, text = ChatFormat(tokenizer), "Is hydroxyzine safe after a nephrostomy?"
    expected = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    assert chat.prompt([Message("user", text)]).token_ids == tuple(expected["input_ids"])
    assert chat.encode_reply(text)[:-1] == tuple(tokenizer.encode(text, add_special_tokens=False))


def test_padded_vocabulary_is_masked_by_sampler_and_learner(tmp_path):
    name = save_tiny_model(tmp_path, vocab_size=512)
    engine, trainer = start_engine(name), make_trainer(name)
    prompt = engine.chat.prompt(
        [Message("user", "a")], trainer.composer.compose([make_composer_request("a", "solver")])[0]
    )
    completions = run_requests(
        engine, [(prompt, make_fixed_length_sampling(24, temperature=1.0, seed=seed)) for seed in range(4)]
    )
    assert max(max(completion.reply_ids) for completion in completions) < len(engine.chat.tokenizer)
    samples = tuple(Sample(index % 2, (completion,)) for index, completion in enumerate(completions))
    group = Group("a", 0, 1.0, samples)
    assert trainer.run_lmpo_step([group], 0).max_logprob_gap < 1e-4


@pytest.mark.parametrize("subdirectory", ["", "adapter alone"])
def test_adapter_directory_is_rejected_with_merge_instructions(tmp_path, subdirectory):
    model = load_backbone(ModelSettings(name=save_tiny_model(tmp_path), device="cpu"))
    with torch.random.fork_rng():
        get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / subdirectory)
    for load in (start_engine, make_trainer):
        with pytest.raises(InputError, match=r"PEFT adapter.*merge_and_unload"):
            load(str(tmp_path / subdirectory))
