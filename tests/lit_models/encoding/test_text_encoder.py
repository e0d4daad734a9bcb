import pytest
import torch

from litloom.lit_models import TextEncoder, UserError
from litloom.lit_models.encoding.text_encoder import clean
from support.wan import WORDS, original_umt5_keys, save_text_encoder, save_tokenizer, umt5

TEXTS = ["pick the cube", "", "place the cube the cube the cube", "Pick the cube the cube"]


def plain(network, tokenizer, texts, length):
    batch = tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    tokens = network(input_ids=batch.input_ids, attention_mask=batch.attention_mask).last_hidden_state
    return tokens * batch.attention_mask[..., None], batch.attention_mask.bool()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_original_file_and_the_folder_equal_transformers_in_their_own_type(dtype):
    network, tokenizer = umt5().to(dtype), save_tokenizer("wan/google/umt5-xxl")
    network.save_pretrained("pipeline/text_encoder")
    save_tokenizer("pipeline/tokenizer")
    torch.save(original_umt5_keys(network), "wan/umt5.pth")
    tokens, mask = plain(network, tokenizer, TEXTS, 6)
    encoders = [TextEncoder(name, max_text_tokens=6) for name in ("wan/umt5.pth", "pipeline", "pipeline/text_encoder")]
    for encoder in encoders:
        embedded = encoder(TEXTS)
        torch.testing.assert_close(embedded.tokens, tokens, rtol=0, atol=1e-5)
        assert torch.equal(embedded.mask, mask)
        assert embedded.cut == 1
    assert len({encoder.settings()["text_encoder"]["fingerprint"] for encoder in encoders}) == 1


def test_t5_small_by_name_equals_transformers():
    from transformers import AutoTokenizer, T5EncoderModel

    name, texts = "google-t5/t5-small", ["pick the pear from the counter", "valid", " |  | "]
    try:
        network, tokenizer = T5EncoderModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} does not download here")
    tokens, _ = plain(network, tokenizer, [" ".join(text.split()) for text in texts], 64)
    torch.testing.assert_close(TextEncoder(name)(texts).tokens, tokens, rtol=0, atol=1e-5)


def test_by_default_no_text_is_cut_and_one_past_the_limit_is_refused():
    save_text_encoder("encoder")
    encoder = TextEncoder("encoder")
    texts = [" ".join(["pick the cube"] * 30), "pick"]
    tokens, mask = plain(encoder.network, encoder.tokenizer, texts, 92)
    embedded = encoder(texts)
    torch.testing.assert_close(embedded.tokens, tokens, rtol=0, atol=1e-5)
    assert (embedded.mask.sum(dim=1).tolist(), embedded.cut) == (mask.sum(dim=1).tolist(), 0)
    assert embedded.mask[0].tolist() == [True] * 91 + [False]
    with pytest.raises(UserError, match="more than 4096 tokens"):
        encoder(["cube " * 4096])


def test_text_is_cleaned_as_wan_cleans_it():
    assert clean("  Pick\n\tthe cafÃ© &amp;amp; <b>cube ") == "Pick the café & <b>cube"


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("blocks.1.pos_embedding.embedding.weight", None, r"block\.1.*relative_attention_bias.weight is missing"),
        ("blocks.0.ffn.fc1.weight", torch.zeros(15, 12), r"wi_1.weight is \[15, 12\], not \[14, 12\]"),
    ],
)
def test_loading_is_strict(key, tensor, message):
    state = original_umt5_keys(umt5()) | {key: tensor}
    torch.save({key: tensor for key, tensor in state.items() if tensor is not None}, "umt5.pth")
    save_tokenizer("tokenizer")
    with pytest.raises(UserError, match=message) as caught:
        TextEncoder("umt5.pth", "tokenizer")
    assert key in str(caught.value)


def test_a_wrong_or_missing_tokenizer_is_named():
    save_text_encoder("encoder")
    save_tokenizer("larger", [*WORDS, "▁extra"])
    with pytest.raises(UserError, match="gives token 11"):
        TextEncoder("encoder", "larger")(["extra"])
    umt5().save_pretrained("bare")
    with pytest.raises(UserError, match="holds no tokenizer"):
        TextEncoder("bare")
