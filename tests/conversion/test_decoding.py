import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import nbtrt
from nbtrt.converted import find_result
from tests.helpers import assert_close_results

TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=32, n_head=2, initializer_range=0.3, **TOKENS
    )
    return transformers.GPT2LMHeadModel(config).eval()


def t5(**options):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, **TOKENS, decoder_start_token_id=0, **options)
    return transformers.T5ForConditionalGeneration(config).eval()


def write(model, batch, length, new, **options):
    ids = torch.randint(
        3,
        99,
        (batch, length),
        generator=torch.Generator(torch.get_default_device()).manual_seed(length),
    )
    mask = torch.ones_like(ids)
    mask[1:, 0] = 0
    torch.manual_seed(0)
    return model.generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=new, min_new_tokens=new, **options
    )


def examples(model):
    return [write(model, 1, 3, 4), write(model, 4, 9, 6), write(model, 2, 5, 3, num_beams=2)]


@pytest.fixture(scope="module")
def pair():
    model = gpt2()
    return nbtrt.accelerate(model, examples, on_miss="raise", tf32=False), model


def test_prefill_and_decoding_share_one_engine(pair):
    report = nbtrt.analyze(pair[0])
    (part,) = report.parts
    assert (report.engine_count, report.flop_coverage, report.accuracy.passed) == (1, 1, True)
    assert (part.name, part.calls, len(part.shapes)) == ("forward", 13, 2)
    assert part.shapes[0]["attention_mask"].endswith(",past+seq")


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((3, 5, 4), {}),
        ((1, 7, 3), {}),
        ((1, 4, 5), {"num_beams": 3}),
        ((2, 6, 5), {"do_sample": True, "top_k": 20}),
    ],
)
def test_other_calls_run_in_that_engine(pair, sizes, options):
    assert torch.equal(*(write(model, *sizes, **options) for model in pair))


def test_it_is_the_same_kind_of_object_on_the_same_weights(pair):
    fast, model = pair
    assert type(fast) is type(model) and fast.to(model.device).eval() is fast
    assert (fast.config.n_embd, fast.dtype, fast.device) == (32, model.dtype, model.device)
    assert fast.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    assert "forward" not in vars(model) and fast.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(write(fast, 2, 4, 3), write(model, 2, 4, 3))
    with pytest.raises(nbtrt.NbtrtError, match=r"no engine for this call.*30"):
        write(fast, 30, 4, 2)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert other.lm_head.weight.data_ptr() != model.lm_head.weight.data_ptr()
        assert torch.equal(write(other, 2, 4, 3), write(model, 2, 4, 3))  # a miss would raise


def test_it_loads_into_a_fresh_subject_of_the_same_weights(pair, tmp_path):
    nbtrt.save(pair[0], tmp_path / "saved")
    loaded = nbtrt.load(tmp_path / "saved", module=gpt2())
    assert torch.equal(write(loaded, 1, 4, 3), write(pair[1], 1, 4, 3))
    assert nbtrt.analyze(loaded).parts == nbtrt.analyze(pair[0]).parts
    other = gpt2()
    other.lm_head.weight.data[0] += 1
    for module, message in ((None, "module=original"), (other, "lacks the weights")):
        with pytest.raises(nbtrt.NbtrtError, match=message):
            nbtrt.load(tmp_path / "saved", module=module)


@pytest.mark.slow
def test_one_option_widens_the_past_and_attention_stays_fused():
    model, shapes = gpt2(), {"past": "0:200", "batch": "1:4"}
    fast = nbtrt.accelerate(
        model, lambda m: write(m, 2, 5, 3), shapes=shapes, precision="fp16", on_miss="raise"
    )
    assert write(fast, 3, 4, 60).shape == (3, 64)
    assert write(fast, 1, 4, 2).shape == (1, 6)  # with no padding, generate passes no mask
    assert not any("unfused" in notice for notice in nbtrt.analyze(fast).notices)


@pytest.mark.slow
@pytest.mark.cpu_models
def test_a_static_cache():
    model, options = gpt2(), {"cache_implementation": "static", "max_cache_len": 16}
    fast = nbtrt.accelerate(model, lambda m: write(m, 2, 5, 4, **options), tf32=False)
    assert torch.equal(write(fast, 2, 5, 6, **options), write(model, 2, 5, 6, **options))
    assert nbtrt.analyze(fast).flop_coverage > 0.9


@pytest.mark.slow
def test_an_encoder_and_a_decoder():
    model = t5()
    fast = nbtrt.accelerate(
        model, lambda m: [write(m, 1, 3, 3), write(m, 4, 9, 7)], on_miss="raise", tf32=False
    )
    assert {part.name for part in nbtrt.analyze(fast).parts} == {"encoder", "forward"}
    for sizes in ((3, 5, 6), (1, 8, 4)):
        assert torch.equal(write(fast, *sizes), write(model, *sizes))


@pytest.mark.filterwarnings("ignore:.* runs in torch for this call")
def test_a_rebuild_for_the_misses_keeps_the_widened_lengths():
    model = t5(n_positions=32)
    fast = nbtrt.accelerate(model, lambda m: write(m, 1, 6, 4), tf32=False)
    write(fast, 2, 7, 4), write(fast, 1, 9, 4, num_beams=2)  # the encoder takes the second
    assert nbtrt.analyze(fast).misses
    wider = nbtrt.rebuild(fast, add_misses=True)
    for sizes in ((1, 3, 4), (2, 30, 8)):
        assert torch.equal(write(wider, *sizes), write(model, *sizes))
    assert not nbtrt.analyze(wider).misses


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* runs in torch for this call")
def test_a_rebuild_takes_the_first_step_of_a_second_text_that_missed():
    model = t5(n_positions=32)
    fast = nbtrt.accelerate(model, lambda m: write(m, 2, 6, 4), tf32=False)
    write(fast, 4, 7, 9), write(fast, 1, 6, 9)
    wider = nbtrt.rebuild(fast, add_misses=True, on_miss="raise")
    assert torch.equal(write(wider, 1, 6, 9), write(model, 1, 6, 9))


class ByHand(nn.Module):
    """A cache that is None at first, a position that is a Python int, and a loop in a method."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(32, 8)
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 20)

    def step(self, ids, position, past):
        x = self.words(ids) + self.places(torch.arange(position, position + ids.shape[1]))
        keys = self.mix(x) if past is None else torch.cat([past, self.mix(x)], 1)
        return self.head(F.scaled_dot_product_attention(x[:, -1:], keys, keys)), keys

    def generate(self, ids, count):
        scores, position, past = [], 0, None
        for _ in range(count):
            logits, past = self.step(ids, position, past)
            position, ids = position + ids.shape[1], logits.argmax(-1)
            scores.append(logits)
        return torch.cat(scores, 1)


def test_a_loop_written_by_hand():
    model, ids = ByHand().eval(), torch.randint(20, (2, 5))
    fast = nbtrt.accelerate(model, lambda m: m.generate(ids, 12), on_miss="raise", tf32=False)
    report = nbtrt.analyze(fast)
    assert ([part.name for part in report.parts], report.engine_count) == (["step"], 1)
    assert_close_results(fast.generate(ids[:, :3], 9), model.generate(ids[:, :3], 9))
    assert not find_result(model)


def test_a_missing_mask_is_not_filled_in_if_the_model_makes_its_own():
    class Padding(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(20, 8), nn.Linear(8, 2)

        def forward(self, ids, mask=None):
            mask = (ids != 0).long() if mask is None else mask
            return self.head(self.words(ids) * mask[..., None])

    model, ids = Padding().eval(), torch.randint(1, 20, (2, 5))
    fast = nbtrt.accelerate(model, lambda m: [m(ids), m(ids, torch.ones_like(ids))], tf32=False)
    ids[:, -2:] = 0
    assert_close_results(fast(ids), model(ids))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_a_run_of_one_prompt_serves_padded_batches_once_widened(family, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **TOKENS)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    shapes = {"batch": "1:4", "seq": "1:9", "past": "0:30"}
    fast = nbtrt.accelerate(
        model, lambda m: write(m, 1, 4, 4), shapes=shapes, on_miss="raise", tf32=False
    )
    assert nbtrt.analyze(fast).engine_count == 1
    nbtrt.save(fast, tmp_path / "saved")
    fast = nbtrt.load(tmp_path / "saved", module=model)
    for sizes, options in (((3, 7, 9), {}), ((1, 5, 4), {"num_beams": 3})):
        assert torch.equal(write(fast, *sizes, **options), write(model, *sizes, **options))


@pytest.mark.filterwarnings("error:.*runs in torch")
@pytest.mark.parametrize("is_method", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_converting_a_function_that_generates_gives_that_one_engine(is_method, tmp_path):
    model, ids = gpt2(), torch.randint(3, 99, (2, 4))
    model.generation_config.update(max_new_tokens=5, min_new_tokens=5)

    def continued(inputs):
        return model.generate(inputs)

    subject = model.generate if is_method else continued
    fast = nbtrt.convert(subject, ids, shapes={"inputs": "1:3,2:9", "past": "0:40"}, tf32=False)
    (part,) = fast.report.parts
    assert (fast.report.engine_count, fast.report.flop_coverage > 0.95) == (1, True)
    assert ":40," in str(part.shapes) and fast.report.accuracy.passed
    fast.save(tmp_path / "saved", samples=1)
    for module in (fast, nbtrt.load(tmp_path / "saved", module=subject)):
        for other in (torch.randint(3, 99, (1, 9)), torch.randint(3, 99, (3, 2))):
            assert torch.equal(module(other), model.generate(other))
        assert not module.report.misses
