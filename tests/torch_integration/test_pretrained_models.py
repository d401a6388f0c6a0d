"""Three models from the Hugging Face hub give eager mode's results, nearly all of it compiled into one call."""

import pytest
import torch
import transformers
from torch.utils import _pytree as pytree
from torch_checks import compiled

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
}


def tensors_of(output):
    layers = getattr(output.get("cache"), "layers", [])
    return [value for value in pytree.tree_leaves(dict(output)) if isinstance(value, torch.Tensor)] + [
        tensor for layer in layers for tensor in (layer.keys, layer.values)
    ]


@pytest.mark.sampled(3)
@torch.no_grad()
@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch(name):
    model = MODELS[name].from_pretrained(name, dtype=torch.float32).eval()
    tokens, mask = (
        torch.randint(1000, 20000, (2, 11), generator=torch.Generator().manual_seed(0)),
        torch.ones(2, 11).long(),
    )
    mask[1, :4] = 0
    fast, report = compiled(model, fullgraph=True)
    got, expected = (tensors_of(run(input_ids=tokens, attention_mask=mask)) for run in (fast, model))
    assert len(expected) == (2 if "MiniLM" in name else 1 + 2 * model.config.num_hidden_layers)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert report.share >= 0.95 and len(report.programs) == 1, str(report)
    assert f"for layer in range({model.config.num_hidden_layers})" in report.programs[0]
