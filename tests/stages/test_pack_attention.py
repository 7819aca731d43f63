"""Given `ids_positions`, a Hugging Face model treats a packed row as its separate documents."""

import numpy as np
import pytest

import feedline as fl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROW_LENGTH = 16
LENGTHS = [5, 1, 9, 3, 1, 1, 16, 7, 2, 12, 4, 6]
VOCABULARY = 100
# Large weights, so that any attention across documents shows.
TINY = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": ROW_LENGTH}
FAMILIES = {"gpt2": {}, "llama": {"intermediate_size": 64}}
SAME, DIFFERENT = 1e-4, 0.1


@pytest.fixture(scope="module", params=[f"{name}-{kind}" for name in FAMILIES for kind in ("eager", "sdpa")])
def model(request):
    family, attention = request.param.split("-")
    config = transformers.AutoConfig.for_model(family, **TINY, **SHAPE, **FAMILIES[family])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval().requires_grad_(False)


@pytest.fixture(params=["best_fit", "concat"])
def batch(request):
    rng = np.random.default_rng(0)
    documents = fl.source([{"ids": rng.integers(1, VOCABULARY, length)} for length in LENGTHS])
    (batch,) = fl.Loader(documents.pack({"ids": ROW_LENGTH}, request.param).batch(100), workers=0, output="torch")
    return batch


def distance_from_separate_documents(model, batch, **arguments):
    """Under "concat", each piece of a document that was cut counts as a document."""
    logits = model(batch["ids"], **arguments).logits
    distances = []
    for ids, segments, packed in zip(batch["ids"], batch["ids_segment_ids"], logits, strict=True):
        for segment in range(1, int(segments.max()) + 1):
            inside = segments == segment
            distances.append((model(ids[inside][None]).logits[0] - packed[inside]).abs().max())
    assert len(distances) >= len(LENGTHS)
    return torch.stack(distances).max()


def test_a_packed_row_gives_the_logits_of_its_documents(model, batch):
    assert distance_from_separate_documents(model, batch, position_ids=batch["ids_positions"], use_cache=False) < SAME


def test_positions_that_run_on_let_documents_see_each_other(model, batch):
    positions = torch.arange(ROW_LENGTH).expand_as(batch["ids"])
    assert distance_from_separate_documents(model, batch, position_ids=positions, use_cache=False) > DIFFERENT


def test_with_a_cache_transformers_does_not_look_for_documents(model, batch):
    positions = batch["ids_positions"]
    assert distance_from_separate_documents(model, batch, position_ids=positions, use_cache=True) > DIFFERENT


def test_with_a_padding_mask_transformers_does_not_look_for_documents(model, batch):
    arguments = {"position_ids": batch["ids_positions"], "attention_mask": batch["ids_segment_ids"] > 0}
    assert distance_from_separate_documents(model, batch, **arguments, use_cache=False) > DIFFERENT
