"""`exact` and `token_logprobs`, as a trainer uses them."""

import copy

import pytest
import torch
import transformers

from samebit import SamplingParams
from samebit.training import exact, token_logprobs
from tests.checkpoints import VOCAB_SIZE
from tests.engines import generate, start
from tests.programs import run_python
from tests.training.support import (
    SEQUENCES,
    as_bytes,
    bits_of_folder,
    engine_bits,
    gradients,
    load,
    padded,
    trainer_bits,
)

IDS = torch.tensor([SEQUENCES[1]])


@pytest.fixture
def model(tiny):
    return exact(load(tiny("llama", "bfloat16"), torch.bfloat16))


@pytest.fixture
def llm(tiny):
    with start(tiny("llama", "bfloat16"), logprobs_mode="processed_logprobs") as llm:
        yield llm


@pytest.mark.slow
def test_only_asking_for_training_imports_torch():
    code = "import sys, samebit; assert 'torch' not in sys.modules; samebit.training.exact"
    run_python("-c", code)


@pytest.mark.parametrize("temperature", [0, 0.7, 1, 1.9])
def test_token_logprobs_are_those_that_were_sampled(model, llm, temperature):
    params = SamplingParams(
        temperature=temperature, seed=0, max_tokens=40, ignore_eos=True, logprobs=0
    )
    [choice] = generate(llm, [SEQUENCES[1]], params)[0].outputs
    ids = torch.tensor([SEQUENCES[1] + choice.token_ids])
    ours = token_logprobs(model(ids, logits_to_keep=41).logits[:, :-1], ids[:, -40:], temperature)
    pairs = zip(choice.token_ids, choice.logprobs, strict=True)
    assert ours.tolist() == [[step[token].logprob for token, step in pairs]]


@pytest.mark.parametrize("shape", [(), (0,), (2, 30)])
def test_token_logprobs_has_the_values_and_gradient_of_a_log_softmax(shape):
    torch.manual_seed(0)
    logits = torch.randn(*shape, 50_000, requires_grad=True)  # so wide that it takes two slices
    ids, weights = torch.randint(50_000, shape), torch.randn(shape)
    ours = token_logprobs(logits, ids, 0.7)
    theirs = (logits / 0.7).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits, weights) for y in (ours, theirs)))


def test_every_change_to_the_weights_is_seen_and_saved(model, llm, tmp_path):
    seen = {trainer_bits(model)}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    gradients(model)
    for change in (optimizer.step, lambda: model.lm_head.weight.data.mul_(2)):
        change()
        llm.update_weights(model.named_parameters())
        assert trainer_bits(model) == engine_bits(llm)
        seen.add(engine_bits(llm))
    assert len(seen) == 3
    model.save_pretrained(tmp_path)
    assert trainer_bits(model) == bits_of_folder(str(tmp_path), skip_tokenizer_init=True)


def test_a_copy_is_exact_with_weights_of_its_own(model, llm):
    reference = copy.deepcopy(model)
    model.lm_head.weight.data.zero_()
    assert trainer_bits(reference) == engine_bits(llm) != trainer_bits(model)


def test_threads_and_autocast_change_no_bit(model, llm):
    torch.set_num_threads(3)
    with torch.autocast("cpu", torch.float16):
        assert trainer_bits(model) == engine_bits(llm)


def test_packed_sequences_do_not_see_each_other(model, llm):
    ids = torch.tensor([[token for tokens in SEQUENCES for token in tokens]])
    positions = torch.cat([torch.arange(len(tokens)) for tokens in SEQUENCES])[None]
    assert as_bytes(model(ids, position_ids=positions).logits) == engine_bits(llm)


def test_a_row_may_be_all_padding(model):
    output = model(IDS.repeat(2, 1), torch.tensor([[0], [1]]).expand(2, IDS.shape[1]))
    assert not output.logits[0].any() and output.logits[1].equal(model(IDS).logits[0])


def test_labels_and_logits_to_keep_mean_what_they_do_in_transformers(tiny):
    theirs, ours = load(tiny()), exact(load(tiny()))
    for options in (
        dict(labels=IDS),
        dict(labels=IDS, num_items_in_batch=100),
        dict(logits_to_keep=3, labels=IDS[:, -3:], shift_labels=IDS[:, :3]),
        dict(logits_to_keep=torch.tensor([4, 0])),
    ):
        both = [m(IDS, **options, use_cache=False, return_dict=False) for m in (ours, theirs)]
        torch.testing.assert_close(*both, atol=1e-4, rtol=0)


def test_beam_search_finds_what_transformers_finds(tiny):
    options = dict(padded(["left"] * 3), num_beams=2, max_new_tokens=4)
    assert exact(load(tiny())).generate(**options).equal(load(tiny()).generate(**options))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("name", ["mixtral", "gemma4_text"])  # the second shares keys among layers
def test_checkpointing_keeps_little_and_changes_no_gradient(tiny, name):
    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.numel()) or x, lambda x: x
        ):
            return gradients(model), sum(kept)

    model = exact(load(tiny(name))).train()
    expected, all_kept = run()
    model.gradient_checkpointing_enable()
    found, kept = run()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert kept < all_kept / 2


def test_dropout_is_refused_in_training_mode_only(tiny):
    for folder, place in (
        (tiny("gpt2"), "transformer.drop"),
        (tiny(attention_dropout=0.1), "layers.0.self_attn.attention_dropout"),
    ):
        model = exact(load(folder))
        assert trainer_bits(model) == bits_of_folder(folder)
        with pytest.raises(ValueError, match=f"{place} drops values at a rate of 0.1"):
            model.train()(IDS)


def test_a_routers_noise_and_balancing_loss_are_refused(tiny):
    model = exact(load(tiny("mixtral"), router_jitter_noise=0.1, output_router_logits=True))
    with pytest.raises(ValueError, match="argument output_router_logits"):
        model(IDS)
    model(IDS, output_router_logits=False)
    with pytest.raises(ValueError, match="router_jitter_noise"):
        model.train()(IDS, output_router_logits=False)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (dict(input_ids=IDS[0]), r"shape \[batch, length\]"),
        (dict(input_ids=IDS + VOCAB_SIZE), "ids are from 0 to 383"),
        (dict(input_ids=IDS.float()), "must be integers"),
        (dict(input_ids=None, inputs_embeds=torch.zeros(1, 2, 72)), "argument inputs_embeds"),
        (dict(output_hidden_states=True), "argument output_hidden_states"),
        (dict(attention_mask=torch.ones(1, 1, 19, 19)), r"shape \[1, 19\]"),
        (dict(attention_mask=IDS), "1 for tokens and 0 for padding"),
        (dict(attention_mask=IDS * 0), "leaves no token"),
        (dict(position_ids=torch.arange(1, 20)[None]), "count each sequence's tokens from 0"),
    ],
)
def test_an_input_that_cannot_be_followed_is_refused_by_name(model, inputs, message):
    with pytest.raises(ValueError, match=message):
        model(**dict(input_ids=IDS) | inputs)


def test_a_cache_that_cannot_be_followed_is_refused(tiny):
    model = exact(load(tiny("mistral")))
    with pytest.raises(ValueError, match="needs a DynamicCache"):
        model.generate(IDS, max_new_tokens=2, cache_implementation="static")
    ids, mask = padded().values()
    with torch.no_grad(), pytest.raises(ValueError, match="pad on the left"):
        model(ids[:, :1], torch.cat([mask, mask[:, :1]], 1), past_key_values=model(ids, mask)[1])
    with pytest.raises(ValueError, match="no gradient passes through a cache"):
        model(IDS, past_key_values=model(IDS, use_cache=True)[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.lm_head.register_forward_hook(print), "lm_head has the forward hook print"),
        (lambda m: m.resize_token_embeddings(400, mean_resizing=False), r"call exact\(\) again"),
        (lambda m: m.double(), "of torch.float64"),
        (lambda m: m.lm_head.to("meta"), "lm_head.weight is on meta"),
        (lambda m: setattr(m, "lm_head", torch.nn.Linear(72, 384)), "parameter lm_head.bias"),
    ],
)
def test_a_change_to_the_model_that_cannot_be_followed_is_refused(model, change, message):
    change(model)
    with pytest.raises(ValueError, match=message):
        model(IDS)


def test_what_is_no_language_model_of_the_engine_is_refused(tiny):
    with pytest.raises(TypeError, match="AutoModelForCausalLM, not a LlamaModel"):
        exact(transformers.AutoModel.from_pretrained(tiny()))
    with pytest.raises(ValueError, match="dtype must be one of"):
        exact(load(tiny()), dtype=torch.float64)
    untied = load(tiny("gpt2"))
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight.clone())
    with pytest.raises(ValueError, match="the config ties them"):
        exact(untied)
    config = transformers.OPTConfig(vocab_size=8, hidden_size=12, ffn_dim=8, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"OPTForCausalLM.*is not supported"):
        exact(transformers.OPTForCausalLM(config))


@pytest.mark.parametrize(
    ("ids", "temperature", "message"),
    [([1], 1, r"need \[2\]"), ([1, -100], 1, "has -100"), ([1, 2], -1, "temperature")],
)
def test_token_logprobs_refuses_bad_arguments(ids, temperature, message):
    with pytest.raises(ValueError, match=message):
        token_logprobs(torch.zeros(2, 8), torch.tensor(ids), temperature)
