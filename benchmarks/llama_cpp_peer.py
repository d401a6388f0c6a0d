"""llama.cpp, through its C interface, on a GGUF file written from the same weights."""

import logging
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.contest import CORES
from examples.llama import Weights

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)


def _paired(rows: np.ndarray, head_dim: int) -> np.ndarray:
    """llama.cpp rotates neighbouring channels, where the checkpoint pairs a head's two halves."""
    return rows.reshape(-1, 2, head_dim // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def write_gguf(path: Path, config: dict, weights: Weights, kind: str) -> None:
    """Saves bf16 weights with a tied head and no biases, as `kind`: f16 or bf16."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(len(weights.layers))
    writer.add_head_count(weights.heads)
    writer.add_head_count_kv(weights.kv_heads)
    writer.add_layer_norm_rms_eps(weights.eps)
    writer.add_rope_freq_base(config["rope_theta"])
    named = {"token_embd": weights.embedding, "output_norm": weights.norm}
    for n, layer in enumerate(weights.layers):
        q, k, v = np.split(layer.qkv.weight, np.cumsum([weights.heads, weights.kv_heads]) * weights.head_dim)
        parts = {
            "attn_norm": layer.attention_norm,
            "attn_q": _paired(q, weights.head_dim),
            "attn_k": _paired(k, weights.head_dim),
            "attn_v": v,
            "attn_output": layer.out.weight,
            "ffn_norm": layer.mlp_norm,
            "ffn_gate": layer.gate.weight,
            "ffn_up": layer.up.weight,
            "ffn_down": layer.down.weight,
        }
        named |= {f"blk.{n}.{name}": part for name, part in parts.items()}
    for name, tensor in named.items():
        if tensor.ndim == 2 and kind == "bf16":
            writer.add_tensor(f"{name}.weight", tensor.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(f"{name}.weight", tensor.astype(np.float16 if tensor.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, config: dict, weights: Weights, kind: str, positions: int) -> None:
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(path := Path(folder, "model.gguf"), config, weights, kind)
            model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = positions
        settings.n_threads = settings.n_threads_batch = len(CORES)
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.context = model and llama_cpp.llama_init_from_model(model, settings)
        if not self.context:
            raise RuntimeError("llama.cpp could not load the model")
        self.vocabulary = config["vocab_size"]

    def run(self, prompt: list[int], count: int) -> np.ndarray:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        for _ in range(count):
            tokens = (llama_cpp.llama_token * len(prompt))(*prompt)
            if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(prompt))):
                raise RuntimeError(f"llama_decode returned {status}")
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocabulary,))
            prompt = [int(logits.argmax())]
        return logits
