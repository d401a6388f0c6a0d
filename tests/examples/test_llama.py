"""`examples/llama.py` against `transformers`: a real model, and tiny random ones for each kind of checkpoint."""

import codecs
import itertools
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from examples import llama

F32, BF16 = llama.DTYPES["f32"], llama.DTYPES["bf16"]
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Zoë wrote from a café in 東京 about her journey. " * 8 + "She began:",  # several tiles of queries and of keys
]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def reference_tokens(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def load_reference(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def run_python(*args, **environment):
    environment = os.environ | {"PYTHONUTF8": "1"} | environment
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, encoding="utf-8", env=environment)


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """PyTorch's threads wait for each other by spinning, which is very slow while other tests hold the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def smol():
    """The checkpoint, and the model and tokenizer of `transformers`."""
    name = llama.DEFAULT_MODEL
    return llama.Checkpoint(name), load_reference(name), transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def smol_session(smol):
    return llama.Session(smol[0].weights(F32), 512)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("text", PROMPTS, ids=["prose", "code", "long"])
def test_same_64_tokens_as_transformers(smol, smol_session, text):
    checkpoint, model, tokenizer = smol
    prompt = checkpoint.tokenizer.encode(text).ids
    assert prompt == tokenizer(text).input_ids
    expected = reference_tokens(model, prompt, 64)
    assert len(expected) == 64
    assert list(smol_session.generate(prompt, 64, checkpoint.eos)) == expected


def test_command_line_streams_whole_characters_without_torch(smol):
    _, model, tokenizer = smol
    text = "🦊 鷹 🦊 鷹 🦊 鷹 🦊 鷹"
    tokens = reference_tokens(model, tokenizer(text).input_ids, 12)
    assert "\ufffd" in tokenizer.decode(tokens[1:2])  # a character spans tokens
    done = run_python("-X", "importtime", llama.__file__, "--prompt", text, "--tokens", 12)
    assert done.returncode == 0, done.stderr
    assert done.stdout == text + tokenizer.decode(tokens).rstrip("\ufffd") + "\n"
    assert re.search(r"^compile: [\d.]+ s\nprefill: \d+ tokens, .*/s\ndecode: 11 tokens, .*/s$", done.stderr, re.M)
    imported = re.findall(r"\| +(\w+)$", done.stderr, re.M)
    assert "tegula" in imported and "torch" not in imported


def save_tiny(folder, file_dtype=torch.float32, shard_size="1GB", **settings):
    """A random checkpoint whose tokens are bytes. Even its norms and biases are random."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes | {"vocab_size": 259, "eos_token_id": None} | settings)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in name else 0.0, 0.15)
    model.to(file_dtype).save_pretrained(folder, max_shard_size=shard_size)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def edit_json(path, **changes):
    """Sets keys, or removes those given as `...`."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my modèle"


def assert_same_logits(folder, target, dtype, tolerance):
    """A prefill, a second one after it, and single tokens, each compared with one pass over the whole text."""
    tokens = np.random.default_rng(0).integers(0, 259, 153, np.int32)
    expected = load_reference(folder)(torch.tensor(tokens)[None]).logits[0].numpy()
    session = llama.Session(llama.Checkpoint(str(folder)).weights(dtype), len(tokens), target)
    for start, end in (0, 110), (110, 150), (150, 151), (151, 152), (152, 153):
        token = session.step(tokens[start:end], start)
        logits = np.asarray(session.state.logits)[0]
        np.testing.assert_allclose(logits, expected[end - 1], rtol=0, atol=tolerance)
        assert token == logits.argmax()


VARIANTS = {
    "plain": {},
    "tied and grouped": {"tie_word_embeddings": True, "num_key_value_heads": 2, "rms_norm_eps": 0.01},
    "one kv head and head_dim": {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 20},
    "attention bias": {"attention_bias": True, "num_hidden_layers": 4},
    "mlp bias and one layer": {"mlp_bias": True, "num_hidden_layers": 1},
    "f16 shards": {"file_dtype": torch.float16, "shard_size": "30KB"},
    "bf16 file and theta": {"file_dtype": torch.bfloat16, "rope_parameters": {"rope_theta": 50.0}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
    "llama3 rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("variant", VARIANTS)
def test_checkpoint_variants(folder, target, variant):
    save_tiny(folder, **VARIANTS[variant])
    assert_same_logits(folder, target, F32, 1e-4)


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}, {"rope_type": "llama3", **LLAMA3}])
def test_older_config_layout(folder, scaling):
    save_tiny(folder)
    absent = dict.fromkeys(["rope_parameters", "head_dim", "num_key_value_heads", "attention_bias", "mlp_bias"], ...)
    edit_json(folder / "config.json", rope_theta=300, rope_scaling=scaling, **absent)
    assert_same_logits(folder, "cpu", F32, 1e-4)


def test_bf16(folder, target):
    save_tiny(folder, torch.bfloat16, num_key_value_heads=2)
    assert_same_logits(folder, target, BF16, 0.08)


def test_on_a_gpu_each_token_is_one_launch_and_one_copy_each_way(folder, gpu, capsys):
    save_tiny(folder, tie_word_embeddings=True)
    argv = ["--model", str(folder), "--prompt", "Hi", "--tokens", "4"]
    llama.main(argv), llama.main([*argv, "--target", "cuda"])
    text = capsys.readouterr().out
    assert text[: len(text) // 2] * 2 == text
    if gpu:
        tokens = llama.Session(llama.Checkpoint(str(folder)).weights(F32), 8, "cuda").generate([5, 6], 5)
        next(tokens), next(tokens)
        gpu.calls.clear()
        assert len(list(tokens)) == 3
        assert sum(count for name, count in gpu.calls.items() if "Launch" in name) == 3
        assert gpu.calls["cuMemcpyHtoDAsync"] == gpu.calls["cuMemcpyDtoHAsync"] == 3


def test_weights_are_aligned_whatever_their_size():
    memory = llama.Memory()
    arrays = [memory.empty((size,), BF16) for size in (1, 33, memory.BLOCK // 2 - 40, 7, memory.BLOCK, 5)]
    assert all(array.ctypes.data % 64 == 0 for array in arrays)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_stops_at_any_eos(folder, capsys, file):
    save_tiny(folder)
    tokens = reference_tokens(load_reference(folder), llama.Checkpoint(str(folder)).tokenizer.encode("Hi").ids, 9)
    edit_json(folder / file, eos_token_id=[258, tokens[4]])
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    llama.main(["--model", str(folder), "--prompt", "Hi", "--tokens", "9"])
    assert f"decode: {tokens.index(tokens[4])} tokens" in capsys.readouterr().err


def test_files_saved_on_windows(folder, capsys):
    save_tiny(folder, shard_size="30KB")
    argv = ["--model", str(folder), "--prompt", "Hi", "--tokens", "20", "--dtype", "bf16", "--target", "interpret"]
    llama.main(argv)
    clean = capsys.readouterr().out
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    llama.main(argv)
    assert capsys.readouterr().out == clean != "Hi\n"


def test_no_tokens(folder, capsys):
    save_tiny(folder)
    llama.main(["--model", str(folder), "--prompt", "Hi", "--tokens", "0"])
    assert capsys.readouterr().out == "Hi\n"


def refusal(capsys, folder, *argv):
    """The last line of the error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        llama.main(["--model", str(folder), *argv])
    assert stopped.value.code
    out, err = capsys.readouterr()
    assert not out
    return stopped.value.code if isinstance(stopped.value.code, str) else err.splitlines()[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "the rope type is 'yarn'"),
        ({"hidden_size": ...}, "lacks 'hidden_size'"),
        ({"num_hidden_layers": 4}, "lacks 'model.layers.3."),
        ({"intermediate_size": 71}, "(70, 48), but config.json implies (71, 48)"),
    ],
)
def test_unsupported_config(folder, capsys, changes, message):
    save_tiny(folder)
    edit_json(folder / "config.json", **changes)
    assert message in refusal(capsys, folder)


@pytest.mark.parametrize("pattern", ["config.json", "tokenizer.json", "*.index.json", "model-00002-*"])
def test_missing_or_damaged_file(folder, capsys, pattern):
    save_tiny(folder, shard_size="30KB")
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:100])
    assert f"{path.name} is damaged" in refusal(capsys, folder)
    path.unlink()
    assert f"{path.name.removesuffix('.index.json')} is missing" in refusal(capsys, folder)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--prompt", ""], "--prompt is empty"),
        (["--prompt", "caf\udce9"], "--prompt is not valid UTF-8"),
        (["--tokens", "-1"], "--tokens must be 0 or more"),
        (["--tokens", str(10**15)], "exceed its context of 2048"),
        (["--dtype", "f8"], "invalid choice"),
        (["--target", "abacus"], "'abacus' is not a target"),
    ],
)
def test_bad_flags(folder, capsys, argv, message):
    save_tiny(folder)
    assert message in refusal(capsys, folder, *argv)


@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no such folder"])
def test_unknown_model(name):
    done = run_python(llama.__file__, "--model", name, HF_HUB_OFFLINE="1")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"error: {name}: it is neither a folder nor")
