"""At a model's sizes, the operators fit a GPU's registers."""

import assembler
import pytest
import torch

from tegula import ops


def bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def i32(*shape):
    return torch.empty(shape, dtype=torch.int32, device="meta")


def heads(length, count=32):
    return bf16(2, count, length, 128)


def calls():
    rows, tokens, pages = (
        (bf16(4096, 4096) for _ in range(2)),
        bf16(8, 32, 128),
        (bf16(999, 8, 16, 128) for _ in range(2)),
    )
    yield ops.fused_add_rms_norm, *rows, bf16(4096), 1e-6
    yield (
        ops.scaled_dot_product_attention,
        heads(2048),
        heads(2048, 8),
        heads(2048, 8),
        None,
        0.0,
        True,
        None,
        True,
        heads(2048),
    )
    yield ops.paged_attention_infinilm, tokens, *pages, i32(8, 256), i32(8), None, 0.1, bf16(8, 32, 128)
    yield ops.expert_linear, bf16(512, 1024), bf16(32, 512, 1024), i32(512, 4), bf16(512, 4), bf16(512, 512)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("call", list(calls()), ids=lambda call: call[0].__name__)
def test_no_spills(call, arch):
    assembler.check(call[0].compile(*call[1:], target="cuda", arch=arch).text("asm"))
