"""Images and feature maps."""

import torch
import torch.nn.functional as F

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def group_norm_silu(x, weight, bias, groups: int):
    N, C, H, W = x.shape
    grouped = x.reshape([N, groups, -1])
    centred = grouped - tg.mean(grouped, -1, keepdims=True)
    normed = centred * tg.rsqrt(tg.mean(centred * centred, -1, keepdims=True) + 1e-5)
    y = normed.reshape([N, C, H, W]) * weight[:, None, None] + bias[:, None, None]
    return y * tg.sigmoid(y)


def torch_group_norm_silu(x, weight, bias, groups):
    return F.silu(F.group_norm(x, groups, weight, bias))


def group_norm_inputs(n, c, h, w):
    return torch.randn(n, c, h, w), torch.randn(c), torch.randn(c), c // 4


@tg.jit
def depthwise_conv(x, weight, BH: tg.Const[int] = 16, BW: tg.Const[int] = 64):
    """3x3, padded with zeros, and then ReLU6."""
    N, C, H, W = x.shape
    out = tg.create_tensor(x.shape, x.dtype)
    for n, c, i, j in tg.spmd(N, C, tg.cdiv(H, BH), tg.cdiv(W, BW)):
        acc = tg.full([BH, BW], 0.0)
        for dy in range(3):
            for dx in range(3):
                acc += tg.load(x, [n, c, i * BH + dy - 1, j * BW + dx - 1], [BH, BW], pad=0) * weight[c, 0, dy, dx]
        tg.store(tg.clamp(acc, 0, 6), [n, c, i * BH, j * BW], out)
    return out


def torch_depthwise_conv(x, weight):
    return F.relu6(F.conv2d(x, weight, padding=1, groups=x.shape[1]))


def depthwise_inputs(n, c, h, w):
    return torch.randn(n, c, h, w), torch.randn(c, 1, 3, 3)


@tg.jit
def preprocess(images, mean, deviation):
    """Bytes in [N, H, W, 3] to normalised planes of half the size."""
    x = tg.cast(images, tg.f32)
    halved = (x[:, 0::2, 0::2] + x[:, 0::2, 1::2] + x[:, 1::2, 0::2] + x[:, 1::2, 1::2]) / (4 * 255)
    return tg.permute((halved - mean) / deviation, [0, 3, 1, 2])


def torch_preprocess(images, mean, deviation):
    halved = F.avg_pool2d(images.permute(0, 3, 1, 2).to(mean.dtype), 2) / 255
    return ((halved - mean[:, None, None]) / deviation[:, None, None]).contiguous()


def image_inputs(n, h, w):
    return torch.randint(256, (n, h, w, 3), dtype=torch.uint8), torch.rand(3), torch.rand(3) + 0.2


@tg.jit
def resize(x, height: int, width: int, BLOCK: tg.Const[int] = 256):
    """Bilinear, with the corners aligned."""
    C, H, W = x.shape
    out = tg.create_tensor([C, height, width], x.dtype)
    for c, row in tg.spmd(C, height):
        y = row * (H - 1) / (height - 1)
        top = min(int(y), H - 2)
        for start in range(0, width, BLOCK):
            at = tg.minimum(start + tg.arange(BLOCK), width - 1) * ((W - 1) / (width - 1))
            left = tg.minimum(tg.cast(at, tg.i32), W - 2)
            upper, lower = (
                (1 - (at - left)) * line[left] + (at - left) * line[left + 1] for line in (x[c, top], x[c, top + 1])
            )
            tg.store(upper + (y - top) * (lower - upper), [c, row, start], out)
    return out


def torch_resize(x, height, width):
    return F.interpolate(x[None], (height, width), mode="bilinear", align_corners=True)[0]


@tg.jit
def max_pool(x):
    """3x3 windows, two apart."""
    rows = tg.maximum(tg.maximum(x[..., 0:-2:2, :], x[..., 1:-1:2, :]), x[..., 2::2, :])
    return tg.maximum(tg.maximum(rows[..., 0:-2:2], rows[..., 1:-1:2]), rows[..., 2::2])


def torch_max_pool(x):
    return F.max_pool2d(x, 3, 2)


@tg.jit
def box_overlaps(a, b, BA: tg.Const[int] = 16, BB: tg.Const[int] = 512):
    """Intersection over union, for every pair of boxes (left, top, right, bottom)."""
    out = tg.create_tensor([a.shape[0], b.shape[0]], tg.f32)
    for i, j in tg.spmd(tg.cdiv(a.shape[0], BA), tg.cdiv(b.shape[0], BB)):
        p, q = tg.load(a, [i * BA, 0], [BA, 4]), tg.load(b, [j * BB, 0], [BB, 4])
        left, top = (tg.maximum(p[:, k, None], q[:, k]) for k in (0, 1))
        right, bottom = (tg.minimum(p[:, k, None], q[:, k]) for k in (2, 3))
        shared = tg.relu(right - left) * tg.relu(bottom - top)
        area_p, area_q = ((box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1]) for box in (p, q))
        tg.store(shared / (area_p[:, None] + area_q - shared), [i * BA, j * BB], out)
    return out


def torch_box_overlaps(a, b):
    p, q = a.T.contiguous()[:, :, None], b.T.contiguous()
    shared = (p[2].minimum(q[2]) - p[0].maximum(q[0])).relu() * (p[3].minimum(q[3]) - p[1].maximum(q[1])).relu()
    return shared / ((p[2] - p[0]) * (p[3] - p[1]) + (q[2] - q[0]) * (q[3] - q[1]) - shared)


def box_inputs(*counts):
    return [torch.cat([corner := torch.rand(n, 2), corner + torch.rand(n, 2) + 0.1], 1) for n in counts]


@tg.jit
def edge_strength(image, BH: tg.Const[int] = 32, BW: tg.Const[int] = 256):
    """Sobel's gradient of an image of bytes, without its border."""
    out = tg.create_tensor([image.shape[0] - 2, image.shape[1] - 2], tg.f32)
    for i, j in tg.spmd(tg.cdiv(out.shape[0], BH), tg.cdiv(out.shape[1], BW)):
        x = tg.cast(tg.load(image, [i * BH, j * BW], [BH + 2, BW + 2], pad=0), tg.f32)
        smooth, change = x[:-2] + 2 * x[1:-1] + x[2:], x[2:] - x[:-2]
        gx, gy = smooth[:, 2:] - smooth[:, :-2], change[:, :-2] + 2 * change[:, 1:-1] + change[:, 2:]
        tg.store(tg.sqrt(gx * gx + gy * gy), [i * BH, j * BW], out)
    return out


def torch_edge_strength(image):
    x = image.float()
    smooth, change = x[:-2] + 2 * x[1:-1] + x[2:], x[2:] - x[:-2]
    gx, gy = smooth[:, 2:] - smooth[:, :-2], change[:, :-2] + 2 * change[:, 1:-1] + change[:, 2:]
    return (gx * gx + gy * gy).sqrt()


@tg.jit
def bilateral(image, sharpness: float, BH: tg.Const[int] = 16, BW: tg.Const[int] = 128):
    """Smooths over 5x5 pixels, but not across edges."""
    out = tg.create_tensor(image.shape, image.dtype)
    for i, j in tg.spmd(tg.cdiv(image.shape[0], BH), tg.cdiv(image.shape[1], BW)):
        centre = tg.load(image, [i * BH, j * BW], [BH, BW], pad=0)
        total, weights = tg.full([BH, BW], 0.0), tg.full([BH, BW], 0.0)
        for dy in range(-2, 3):
            for dx in range(-2, 3):
                other = tg.load(image, [i * BH + dy, j * BW + dx], [BH, BW], pad=0)
                weight = tg.exp(-sharpness * (other - centre) ** 2 - (dy * dy + dx * dx) / 4)
                total, weights = total + weight * other, weights + weight
        tg.store(total / weights, [i * BH, j * BW], out)
    return out


def torch_bilateral(image, sharpness):
    (h, w), padded, total, weights = image.shape, F.pad(image, (2, 2, 2, 2)), 0, 0
    for dy in range(-2, 3):
        for dx in range(-2, 3):
            other = padded[2 + dy : 2 + dy + h, 2 + dx : 2 + dx + w]
            weight = (-sharpness * (other - image) ** 2 - (dy * dy + dx * dx) / 4).exp()
            total, weights = total + weight * other, weights + weight
    return total / weights


@tg.jit
def sharpen(image, amount: float):
    """An unsharp mask on [H, W, 3] bytes, without the border."""
    return tg.cast(tg.clamp(unsharp(tg.cast(image, tg.f32), amount), 0, 255), tg.u8)


def unsharp(x, amount):
    rows = x[:, :-4] + 4 * x[:, 1:-3] + 6 * x[:, 2:-2] + 4 * x[:, 3:-1] + x[:, 4:]
    blurred = (rows[:-4] + 4 * rows[1:-3] + 6 * rows[2:-2] + 4 * rows[3:-1] + rows[4:]) / 256
    return x[2:-2, 2:-2] + amount * (x[2:-2, 2:-2] - blurred)


def torch_sharpen(image, amount):
    return unsharp(image.float(), amount).clamp(0, 255).to(torch.uint8)


@tg.jit
def match_template(image, template, BH: tg.Const[int] = 8, BW: tg.Const[int] = 128):
    """The sum of absolute differences at each place."""
    h, w = template.shape
    out = tg.create_tensor([image.shape[0] - h + 1, image.shape[1] - w + 1], tg.f32)
    for i, j in tg.spmd(tg.cdiv(out.shape[0], BH), tg.cdiv(out.shape[1], BW)):
        cost = tg.full([BH, BW], 0.0)
        for y in range(h):
            for x in range(w):
                cost += tg.abs(tg.load(image, [i * BH + y, j * BW + x], [BH, BW], pad=0) - template[y, x])
        tg.store(cost, [i * BH, j * BW], out)
    return out


def torch_match_template(image, template):
    return (image.unfold(0, template.shape[0], 1).unfold(1, template.shape[1], 1) - template).abs().sum((2, 3))


@tg.jit
def flow_step(u, v, dx, dy, dt, smoothness: float):
    """One of Horn and Schunck's steps towards the optical flow, without the border."""
    return horn_schunck(u, v, dx, dy, dt, smoothness)


def horn_schunck(u, v, dx, dy, dt, smoothness):
    u, v = ((x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4 for x in (u, v))
    error = (dx * u + dy * v + dt) / (smoothness + dx * dx + dy * dy)
    return u - dx * error, v - dy * error


def flow_inputs(h, w):
    return *torch.randn(2, h + 2, w + 2), *torch.randn(3, h, w), 0.5


@tg.jit
def dilate(image, radius: int, BH: tg.Const[int] = 32, BW: tg.Const[int] = 128):
    """The brightest byte in the square around each pixel."""
    out = tg.create_tensor(image.shape, image.dtype)
    for i, j in tg.spmd(tg.cdiv(image.shape[0], BH), tg.cdiv(image.shape[1], BW)):
        top = tg.full([BH, BW], 0, image.dtype)
        for dy in range(-radius, radius + 1):
            for dx in range(-radius, radius + 1):
                top = tg.maximum(top, tg.load(image, [i * BH + dy, j * BW + dx], [BH, BW], pad=0))
        tg.store(top, [i * BH, j * BW], out)
    return out


def torch_dilate(image, radius):
    (h, w), padded, top = image.shape, F.pad(image, [radius] * 4), image
    for dy in range(2 * radius + 1):
        for dx in range(2 * radius + 1):
            top = top.maximum(padded[dy : dy + h, dx : dx + w])
    return top


@tg.jit
def surface_normals(depth, scale: float):
    """A unit vector for each pixel of a depth map, without the border."""
    dx, dy = (depth[1:-1, 2:] - depth[1:-1, :-2]) * scale, (depth[2:, 1:-1] - depth[:-2, 1:-1]) * scale
    inverse = tg.rsqrt(dx * dx + dy * dy + 1)
    return tg.concat([(-dx * inverse)[..., None], (-dy * inverse)[..., None], inverse[..., None]], -1)


def torch_surface_normals(depth, scale):
    dx, dy = (depth[1:-1, 2:] - depth[1:-1, :-2]) * scale, (depth[2:, 1:-1] - depth[:-2, 1:-1]) * scale
    inverse = (dx * dx + dy * dy + 1).rsqrt()
    return torch.stack([-dx * inverse, -dy * inverse, inverse], -1)


@tg.jit
def blur_pool(x, PIXELS: tg.Const[int] = 16):
    """Halves [N, H, W, C] under a 3x3 binomial filter."""
    N, H, W, C = x.shape
    out = tg.create_tensor([N, (H + 1) // 2, (W + 1) // 2, C], x.dtype)
    for n, i, j in tg.spmd(N, out.shape[1], tg.cdiv(out.shape[2], PIXELS)):
        t = tg.load(x, [n, 2 * i - 1, 2 * j * PIXELS - 1, 0], [3, 2 * PIXELS + 1, C], pad=0)
        row = t[0] + 2 * t[1] + t[2]
        tg.store((row[0:-2:2] + 2 * row[1:-1:2] + row[2::2]) / 16, [n, i, j * PIXELS, 0], out)
    return out


def torch_blur_pool(x):
    t = F.pad(x, (0, 0, 1, 1, 1, 1))
    rows = t[:, 0:-2:2] + 2 * t[:, 1:-1:2] + t[:, 2::2]
    return (rows[:, :, 0:-2:2] + 2 * rows[:, :, 1:-1:2] + rows[:, :, 2::2]) / 16


@tg.jit
def random_crops(images, corners, size: int, BH: tg.Const[int] = 16, BW: tg.Const[int] = 256):
    """Cuts a square from each image of bytes, at its own corner, and scales it to lie about 0."""
    N, C = images.shape[:2]
    out = tg.create_tensor([N, C, size, size], tg.f32)
    for n, c, i, j in tg.spmd(N, C, tg.cdiv(size, BH), tg.cdiv(size, BW)):
        tile = tg.load(images, [n, c, corners[n, 0] + i * BH, corners[n, 1] + j * BW], [BH, BW])
        tg.store(tg.cast(tile, tg.f32) / 127.5 - 1, [n, c, i * BH, j * BW], out)
    return out


def torch_random_crops(images, corners, size):
    windows = images.unfold(2, size, 1).unfold(3, size, 1)
    return windows[torch.arange(len(images)), :, corners[:, 0], corners[:, 1]] / 127.5 - 1


def crop_inputs(n, whole, size):
    return torch.randint(256, (n, 3, whole, whole), dtype=torch.uint8), torch.randint(whole - size, (n, 2)), size


@tg.jit
def restyle(x, gain, shift):
    """An instance norm of images whose channels come last, with each image's own gain and shift."""
    centred = x - tg.mean(x, (1, 2), keepdims=True)
    scale = tg.rsqrt(tg.mean(centred * centred, (1, 2), keepdims=True) + 1e-5)
    return tg.relu(centred * scale * gain[:, None, None] + shift[:, None, None])


def torch_restyle(x, gain, shift):
    variance, mean = torch.var_mean(x, (1, 2), correction=0, keepdim=True)
    return ((x - mean) * (variance + 1e-5).rsqrt() * gain[:, None, None] + shift[:, None, None]).relu()


WORKLOADS = [
    Workload(
        group_norm_silu, torch_group_norm_silu, group_norm_inputs, (2, 8, 3, 5), (1, 128, 16, 16), (3, 320, 61, 67)
    ),
    Workload(
        depthwise_conv, torch_depthwise_conv, depthwise_inputs, (1, 2, 18, 67), (1, 96, 28, 28), (4, 96, 113, 111)
    ),
    Workload(preprocess, torch_preprocess, image_inputs, (1, 6, 38), (1, 224, 224), (5, 722, 1282)),
    Workload(
        resize,
        torch_resize,
        lambda c, h, w, *size: (torch.rand(c, h, w), *size),
        (2, 3, 9, 4, 21),
        (3, 64, 64, 112, 112),
        (3, 481, 641, 1081, 1443),
        tolerance=1e-3,
    ),
    Workload(
        max_pool,
        torch_max_pool,
        lambda *shape: (torch.randn(shape),),
        (1, 2, 7, 38),
        (1, 64, 56, 56),
        (7, 64, 113, 113),
    ),
    Workload(box_overlaps, torch_box_overlaps, box_inputs, (17, 37), (100, 300), (1003, 4507)),
    Workload(
        edge_strength,
        torch_edge_strength,
        lambda *shape: (torch.randint(256, shape, dtype=torch.uint8),),
        (7, 37),
        (240, 320),
        (2161, 3839),
    ),
    Workload(bilateral, torch_bilateral, lambda *shape: (torch.rand(shape), 8.0), (7, 37), (96, 128), (721, 1283)),
    Workload(
        sharpen,
        torch_sharpen,
        lambda h, w: (torch.randint(256, (h, w, 3), dtype=torch.uint8), 1.5),
        (7, 21),
        (96, 128),
        (1081, 1441),
    ),
    Workload(
        match_template,
        torch_match_template,
        lambda h, w, size: (torch.rand(h, w), torch.rand(size, size)),
        (9, 37, 4),
        (64, 96, 5),
        (481, 641, 11),
    ),
    Workload(flow_step, horn_schunck, flow_inputs, (7, 37), (96, 128), (1081, 1441)),
    Workload(
        dilate,
        torch_dilate,
        lambda h, w, radius: (torch.randint(256, (h, w), dtype=torch.uint8), radius),
        (7, 37, 1),
        (240, 320, 1),
        (2161, 3839, 2),
        tolerance=0,
    ),
    Workload(
        surface_normals,
        torch_surface_normals,
        lambda *shape: (torch.rand(shape), 2.0),
        (7, 37),
        (96, 128),
        (1081, 1441),
    ),
    Workload(
        blur_pool,
        torch_blur_pool,
        lambda *shape: (torch.randn(shape),),
        (1, 3, 35, 5),
        (1, 28, 28, 64),
        (5, 111, 113, 72),
    ),
    Workload(random_crops, torch_random_crops, crop_inputs, (2, 25, 19), (16, 40, 32), (29, 256, 224)),
    Workload(
        restyle,
        torch_restyle,
        lambda n, h, w, c: (torch.randn(n, h, w, c), *torch.randn(2, n, c)),
        (2, 5, 3, 19),
        (1, 28, 28, 48),
        (5, 111, 113, 72),
    ),
]
