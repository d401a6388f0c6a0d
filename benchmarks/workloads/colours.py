"""Colour and tone: kernels that change each pixel by itself, or convert its format."""

import torch

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def saturate(images, factor: float, gamma: float):
    """Moves [N, H, W, 3] colours away from their grey, and corrects their gamma."""
    grey = 0.299 * images[..., 0:1] + 0.587 * images[..., 1:2] + 0.114 * images[..., 2:3]
    return tg.clamp(grey + factor * (images - grey), 0.01, 1) ** gamma


def torch_saturate(images, factor, gamma):
    grey = 0.299 * images[..., 0:1] + 0.587 * images[..., 1:2] + 0.114 * images[..., 2:3]
    return (grey + factor * (images - grey)).clamp(0.01, 1) ** gamma


@tg.jit
def decode_colours(luma, blue, red):
    """Planes of bytes, in which four pixels share their chroma, to planes of red, green and blue."""
    h, w = blue.shape
    y = tg.cast(luma, tg.f32).reshape([h, 2, w, 2]) / 255
    u, v = (tg.cast(plane, tg.f32)[:, None, :, None] / 255 - 0.5 for plane in (blue, red))
    planes = y + 1.402 * v, y - 0.344 * u - 0.714 * v, y + 1.772 * u
    return tg.concat([tg.clamp(plane, 0, 1).reshape([1, 2 * h, 2 * w]) for plane in planes], 0)


def torch_decode_colours(luma, blue, red):
    h, w = blue.shape
    y = luma.float().view(h, 2, w, 2) / 255
    u, v = (plane.float()[:, None, :, None] / 255 - 0.5 for plane in (blue, red))
    return torch.stack([y + 1.402 * v, y - 0.344 * u - 0.714 * v, y + 1.772 * u]).clamp(0, 1).view(3, 2 * h, 2 * w)


def chroma_inputs(h, w):
    return [torch.randint(256, (h // step, w // step), dtype=torch.uint8) for step in (1, 2, 2)]


@tg.jit
def tone_map(image, key: float):
    """Reinhard's operator on planes of red, green and blue."""
    light = 0.2126 * image[0] + 0.7152 * image[1] + 0.0722 * image[2] + 1e-6
    scaled = light * key / tg.exp(tg.mean(tg.log(light)))
    return tg.sqrt(image * (scaled / (1 + scaled) / light))


def torch_tone_map(image, key):
    light = 0.2126 * image[0] + 0.7152 * image[1] + 0.0722 * image[2] + 1e-6
    scaled = light * key / light.log().mean().exp()
    return (image * (scaled / (1 + scaled) / light)).sqrt()


@tg.jit
def foreground(frames, mean, variance, BH: tg.Const[int] = 8, BW: tg.Const[int] = 128):
    """Counts the frames in which each pixel strays from a running model of the background, and gives the last mean."""
    counts, means = tg.create_tensor(mean.shape, tg.i32), tg.create_tensor(mean.shape, tg.f32)
    for i, j in tg.spmd(tg.cdiv(mean.shape[0], BH), tg.cdiv(mean.shape[1], BW)):
        at = [i * BH, j * BW]
        m, v, count = tg.load(mean, at, [BH, BW]), tg.load(variance, at, [BH, BW]), tg.full([BH, BW], 0)
        for t in range(frames.shape[0]):
            d = tg.cast(tg.load(frames, [t, *at], [BH, BW]), tg.f32) - m
            count += tg.cast(d * d > 4 * v, tg.i32)
            m, v = m + d / 16, v + (d * d - v) / 16
        tg.store(count, at, counts)
        tg.store(m, at, means)
    return counts, means


def torch_foreground(frames, mean, variance):
    m, v, count = mean.float(), variance.float(), 0
    for frame in frames:
        d = frame - m
        count = count + (d * d > 4 * v).int()
        m, v = m + d / 16, v + (d * d - v) / 16
    return count, m


def frame_inputs(frames, *shape):
    return torch.randint(256, (frames, *shape), dtype=torch.uint8), 255 * torch.rand(shape), 2000 * torch.rand(shape)


@tg.jit
def hue_planes(image):
    """Planes of red, green and blue to planes of hue, saturation and value."""
    r, g, b = image[0], image[1], image[2]
    value = tg.amax(image, 0)
    chroma = value - tg.amin(image, 0) + 1e-6
    hue = tg.where(value == r, g - b, tg.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma)) / (6 * chroma)
    return tg.concat([tg.where(hue < 0, hue + 1, hue)[None], (chroma / (value + 1e-6))[None], value[None]], 0)


def torch_hue_planes(image):
    (r, g, b), value = image, image.amax(0)
    chroma = value - image.amin(0) + 1e-6
    hue = torch.where(value == r, g - b, torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma)) / (6 * chroma)
    return torch.stack([torch.where(hue < 0, hue + 1, hue), chroma / (value + 1e-6), value])


@tg.jit
def blend_frames(a, b, opacity, BH: tg.Const[int] = 8, BW: tg.Const[int] = 256):
    """Lays planes of bytes over others, under a mask of bytes."""
    out = tg.create_tensor(a.shape, tg.u8)
    for i, j in tg.spmd(tg.cdiv(a.shape[1], BH), tg.cdiv(a.shape[2], BW)):
        weight = tg.cast(tg.load(opacity, [i * BH, j * BW], [BH, BW]), tg.i32)
        for c in range(a.shape[0]):
            p, q = (tg.cast(tg.load(x, [c, i * BH, j * BW], [BH, BW]), tg.i32) for x in (a, b))
            tg.store((p * weight + q * (255 - weight) + 127) // 255, [c, i * BH, j * BW], out)
    return out


def torch_blend_frames(a, b, opacity):
    return ((a.int() * opacity + b.int() * (255 - opacity) + 127) // 255).to(torch.uint8)


def blend_inputs(*shape):
    return *torch.randint(256, (2, 3, *shape), dtype=torch.uint8), torch.randint(256, shape, dtype=torch.uint8)


@tg.jit
def encode_colours(image):
    """[H, W, 3] colours to a plane of luma, and two of chroma in which four pixels share a value."""
    return subsampled(image)


def subsampled(image):
    r, g, b = image[..., 0], image[..., 1], image[..., 2]
    luma = 0.299 * r + 0.587 * g + 0.114 * b
    blue, red = ((x[0::2, 0::2] + x[0::2, 1::2] + x[1::2, 0::2] + x[1::2, 1::2]) / 4 for x in (b - luma, r - luma))
    return luma, 0.564 * blue, 0.713 * red


@tg.jit
def correct_shading(raw, black: float, falloff: float, BH: tg.Const[int] = 16, BW: tg.Const[int] = 256):
    """Subtracts a sensor's black level, and brightens its corners."""
    H, W = raw.shape
    out = tg.create_tensor(raw.shape, tg.f32)
    for i, j in tg.spmd(tg.cdiv(H, BH), tg.cdiv(W, BW)):
        y, x = (i * BH + tg.arange(BH)[:, None]) / H - 0.5, (j * BW + tg.arange(BW)) / W - 0.5
        level = tg.relu(tg.cast(tg.load(raw, [i * BH, j * BW], [BH, BW]), tg.f32) - black)
        tg.store(level * (1 + falloff * (x * x + y * y)) ** 2, [i * BH, j * BW], out)
    return out


def torch_correct_shading(raw, black, falloff):
    y, x = (torch.arange(size) / size - 0.5 for size in raw.shape)
    return (raw - black).relu() * (1 + falloff * (x * x + (y * y)[:, None])) ** 2


WORKLOADS = [
    Workload(
        saturate,
        torch_saturate,
        lambda *shape: (torch.rand(*shape, 3), 1.25, 0.45),
        (1, 3, 19),
        (1, 96, 96),
        (3, 601, 799),
    ),
    Workload(decode_colours, torch_decode_colours, chroma_inputs, (6, 38), (144, 176), (1082, 1918)),
    Workload(
        tone_map, torch_tone_map, lambda *shape: (10 * torch.rand(3, *shape), 0.18), (5, 37), (96, 128), (1081, 1441)
    ),
    Workload(foreground, torch_foreground, frame_inputs, (3, 9, 37), (4, 96, 128), (10, 721, 1283)),
    Workload(hue_planes, torch_hue_planes, lambda *shape: (torch.rand(3, *shape),), (5, 37), (96, 128), (1081, 1441)),
    Workload(blend_frames, torch_blend_frames, blend_inputs, (9, 37), (96, 128), (1081, 1921), tolerance=0),
    Workload(encode_colours, subsampled, lambda *shape: (torch.rand(*shape, 3),), (6, 38), (96, 128), (1082, 1442)),
    Workload(
        correct_shading,
        torch_correct_shading,
        lambda *shape: (torch.randint(4096, shape, dtype=torch.int16), 64.0, 0.8),
        (19, 37),
        (120, 160),
        (1521, 2029),
    ),
]
