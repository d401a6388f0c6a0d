"""Filters and other work on sampled signals."""

import torch
import torch.nn.functional as F

import tegula as tg
from benchmarks.workloads.workload import Workload

Basis = tg.Tensor[tg.f32, ("S", "B")]


@tg.jit
def fir_filter(x, taps):
    length = x.shape[1] - taps.shape[0] + 1
    y = tg.full([x.shape[0], length], 0.0)
    for k in range(taps.shape[0]):
        y += taps[k] * x[:, k : k + length]
    return y


def torch_fir_filter(x, taps):
    return sum(taps[k] * x[:, k : k + x.shape[1] - len(taps) + 1] for k in range(len(taps)))


def convolved(x, taps):
    return F.conv1d(x[None], taps.expand(len(x), 1, -1), groups=len(x))[0]


def fir_inputs(channels, samples, taps):
    return torch.randn(channels, samples), torch.randn(taps)


@tg.jit
def mixed_power(iq, step: float, BLOCK: tg.Const[int] = 1024):
    """Shifts interleaved complex samples in frequency, and gives the real part and the power in dB."""
    channels, samples, _ = iq.shape
    real, power = tg.create_tensor([channels, samples], tg.f32), tg.create_tensor([channels, samples], tg.f32)
    for c, i in tg.spmd(channels, tg.cdiv(samples, BLOCK)):
        pairs = tg.load(iq, [c, i * BLOCK, 0], [BLOCK, 2])
        re, im = pairs[:, 0], pairs[:, 1]
        phase = (i * BLOCK + tg.arange(BLOCK)) * step
        tg.store(re * tg.cos(phase) - im * tg.sin(phase), [c, i * BLOCK], real)
        tg.store(4.342944819 * tg.log(re * re + im * im + 1e-12), [c, i * BLOCK], power)
    return real, power


def torch_mixed_power(iq, step):
    re, im = iq.unbind(-1)
    phase = torch.arange(iq.shape[1], dtype=iq.dtype) * step
    return re * phase.cos() - im * phase.sin(), 10 * torch.log10(re * re + im * im + 1e-12)


@tg.jit
def envelope(x, attack: float, release: float, CHANNELS: tg.Const[int] = 64):
    """Follows the level of each channel of [samples, channels], rising and falling at different rates."""
    out = tg.create_tensor(x.shape, x.dtype)
    for j in tg.spmd(tg.cdiv(x.shape[1], CHANNELS)):
        level = tg.full([CHANNELS], 0.0)
        for t in range(x.shape[0]):
            size = tg.abs(tg.load(x, [t, j * CHANNELS], [CHANNELS]))
            level += tg.where(size > level, attack, release) * (size - level)
            tg.store(level, [t, j * CHANNELS], out)
    return out


def torch_envelope(x, attack, release):
    out, level = x.abs(), torch.zeros_like(x[0])
    for size in out:
        level = size.copy_(level + torch.where(size > level, attack, release) * (size - level))
    return out


@tg.jit
def mel_spectrogram(x, cosines: Basis, sines, filters, hop: tg.Const[int], FRAMES: tg.Const[int] = 48):
    """The window is folded into the [size, bins] basis, and `hop` divides its size."""
    (size, bins), hops = cosines.shape, x.reshape([-1, hop])
    frames = hops.shape[0] - size // hop + 1
    out = tg.create_tensor([frames, filters.shape[1]], tg.f32)
    for i in tg.spmd(tg.cdiv(frames, FRAMES)):
        re, im = tg.full([FRAMES, bins], 0.0), tg.full([FRAMES, bins], 0.0)
        for k in range(size // hop):
            piece = tg.load(hops, [i * FRAMES + k, 0], [FRAMES, hop], pad=0)
            re += piece @ tg.load(cosines, [k * hop, 0], [hop, bins])
            im += piece @ tg.load(sines, [k * hop, 0], [hop, bins])
        tg.store(tg.log((re * re + im * im) @ filters + 1e-6), [i * FRAMES, 0], out)
    return out


def torch_mel_spectrogram(x, cosines, sines, filters, hop):
    frames = x.unfold(0, len(cosines), hop)
    return (((frames @ cosines).square() + (frames @ sines).square()) @ filters + 1e-6).log()


def mel_by_fft(x, cosines, sines, filters, hop):
    spectrum = torch.fft.rfft(x.unfold(0, len(cosines), hop) * cosines[:, 0])
    return ((spectrum.real.square() + spectrum.imag.square()) @ filters + 1e-6).log()


def mel_inputs(hops, hop, size, bands):
    basis = torch.fft.rfft(torch.hann_window(size).diag())
    return torch.randn(hops * hop), basis.real.clone(), basis.imag.clone(), torch.rand(size // 2 + 1, bands), hop


@tg.jit
def frame_features(x, size: tg.Const[int]):
    """The level, the peak and the rate of zero crossings of each frame."""
    frames = x.reshape([x.shape[0], -1, size])
    crossings = tg.mean(tg.where(frames[..., 1:] * frames[..., :-1] < 0, 1.0, 0.0), -1)
    return tg.sqrt(tg.mean(frames * frames, -1)), tg.amax(tg.abs(frames), -1), crossings


def torch_frame_features(x, size):
    frames = x.unflatten(1, (-1, size))
    crossings = (frames[..., 1:] * frames[..., :-1] < 0).to(x.dtype).mean(-1)
    return frames.square().mean(-1).sqrt(), frames.abs().amax(-1), crossings


@tg.jit
def decimate(x, taps, BLOCK: tg.Const[int] = 512):
    """Filters, and keeps every third sample."""
    count = (x.shape[1] - taps.shape[0]) // 3 + 1
    out = tg.create_tensor([x.shape[0], count], tg.f32)
    for c, i in tg.spmd(x.shape[0], tg.cdiv(count, BLOCK)):
        acc = tg.full([BLOCK], 0.0)
        for k in range(taps.shape[0]):
            acc += taps[k] * tg.load(x, [c, 3 * i * BLOCK + k], [3 * BLOCK], pad=0)[::3]
        tg.store(acc, [c, i * BLOCK], out)
    return out


def torch_decimate(x, taps):
    return x.unfold(1, len(taps), 3).mul(taps).sum(-1)


def strided_convolution(x, taps):
    return F.conv1d(x[None], taps.expand(len(x), 1, -1), stride=3, groups=len(x))[0]


@tg.jit
def beamform(x, delays, gains, length: int, BLOCK: tg.Const[int] = 512):
    """Each beam sums the microphones' signals, each with a delay of its own."""
    out = tg.create_tensor([delays.shape[0], length], tg.f32)
    for beam, i in tg.spmd(delays.shape[0], tg.cdiv(length, BLOCK)):
        acc = tg.full([BLOCK], 0.0)
        for m in range(x.shape[0]):
            acc += gains[m] * tg.load(x, [m, i * BLOCK + delays[beam, m]], [BLOCK], pad=0)
        tg.store(acc, [beam, i * BLOCK], out)
    return out


def torch_beamform(x, delays, gains, length):
    return (x.unfold(1, length, 1)[torch.arange(len(x)), delays] * gains[:, None]).sum(1)


def beam_inputs(beams, microphones, length):
    return (
        torch.randn(microphones, length + 64),
        torch.randint(64, (beams, microphones)),
        torch.rand(microphones),
        length,
    )


@tg.jit
def speech_features(x):
    """Normalises [utterances, frames, bands] over time, and adds its slope over five frames."""
    centred = x - tg.mean(x, 1, keepdims=True)
    y = centred * tg.rsqrt(tg.mean(centred * centred, 1, keepdims=True) + 1e-5)
    return tg.concat([y[:, 2:-2], (y[:, 3:-1] - y[:, 1:-3] + 2 * (y[:, 4:] - y[:, :-4])) / 10], -1)


def torch_speech_features(x):
    centred = x - x.mean(1, keepdim=True)
    y = centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt()
    return torch.cat([y[:, 2:-2], (y[:, 3:-1] - y[:, 1:-3] + 2 * (y[:, 4:] - y[:, :-4])) / 10], -1)


@tg.jit
def interpolate(x, phases, BLOCK: tg.Const[int] = 256):
    """Makes four samples of each, with a filter that is laid out as [taps, 4]."""
    count = x.shape[1] - phases.shape[0] + 1
    out = tg.create_tensor([x.shape[0], count, 4], tg.f32)
    for c, i in tg.spmd(x.shape[0], tg.cdiv(count, BLOCK)):
        acc = tg.full([BLOCK, 4], 0.0)
        for k in range(phases.shape[0]):
            acc += tg.load(x, [c, i * BLOCK + k], [BLOCK], pad=0)[:, None] * tg.load(phases, [k, 0], [4])
        tg.store(acc, [c, i * BLOCK, 0], out)
    return out


def torch_interpolate(x, phases):
    return x.unfold(1, len(phases), 1) @ phases


@tg.jit
def denoise(spectrum, strength: float):
    """Wiener's gain on [frames, bins, 2] complex numbers. The noise is a share of each bin's mean power."""
    power = tg.sum(spectrum * spectrum, -1, keepdims=True)
    return spectrum * (power / (power + strength * tg.mean(power, 0)))


def torch_denoise(spectrum, strength):
    power = spectrum.square().sum(-1, keepdim=True)
    return spectrum * (power / (power + strength * power.mean(0)))


@tg.jit
def mix_down(tracks, gains, BLOCK: tg.Const[int] = 512):
    """Mixes [tracks, samples] with [tracks, 2] gains into interleaved stereo, under a soft limiter."""
    out = tg.create_tensor([tracks.shape[1], 2], tg.f32)
    for i in tg.spmd(tg.cdiv(tracks.shape[1], BLOCK)):
        left, right = tg.full([BLOCK], 0.0), tg.full([BLOCK], 0.0)
        for k in range(tracks.shape[0]):
            x = tg.load(tracks, [k, i * BLOCK], [BLOCK])
            left, right = left + gains[k, 0] * x, right + gains[k, 1] * x
        tg.store(tg.tanh(tg.concat([left[:, None], right[:, None]])), [i * BLOCK, 0], out)
    return out


def torch_mix_down(tracks, gains):
    return (tracks.T @ gains).tanh()


@tg.jit
def onsets(magnitudes, frequencies):
    """For [clips, frames, bins], how much each frame's log spectrum has risen, and its centroid."""
    level = tg.log1p(10 * magnitudes)
    centroid = tg.sum(magnitudes * frequencies, -1) / tg.sum(magnitudes, -1)
    return tg.mean(tg.relu(level[:, 1:] - level[:, :-1]), -1), centroid


def torch_onsets(magnitudes, frequencies):
    level = (10 * magnitudes).log1p()
    return (level[:, 1:] - level[:, :-1]).relu().mean(-1), (magnitudes * frequencies).sum(-1) / magnitudes.sum(-1)


@tg.jit
def demodulate(iq):
    """The frequency of [channels, samples, 2] complex samples, from the change between neighbours."""
    return discriminator(iq)


def discriminator(iq):
    re, im = iq[..., 0], iq[..., 1]
    cross = re[:, :-1] * im[:, 1:] - im[:, :-1] * re[:, 1:]
    return cross / (re[:, 1:] * re[:, 1:] + im[:, 1:] * im[:, 1:] + 0.1)


@tg.jit
def despike(x, limit: float, BLOCK: tg.Const[int] = 1024):
    """Replaces each sample that lies far from the median of itself and its neighbours."""
    out = tg.create_tensor(x.shape, x.dtype)
    for c, i in tg.spmd(x.shape[0], tg.cdiv(x.shape[1], BLOCK)):
        before, now, after = (tg.load(x, [c, i * BLOCK + k], [BLOCK], pad=0) for k in (-1, 0, 1))
        median = tg.clamp(now, tg.minimum(before, after), tg.maximum(before, after))
        tg.store(tg.where(tg.abs(now - median) > limit, median, now), [c, i * BLOCK], out)
    return out


def torch_despike(x, limit):
    padded = F.pad(x, (1, 1))
    median = x.clamp(padded[:, :-2].minimum(padded[:, 2:]), padded[:, :-2].maximum(padded[:, 2:]))
    return torch.where((x - median).abs() > limit, median, x)


@tg.jit
def coherence(a, b):
    """For each bin, over the frames of two spectra whose real and imaginary parts alternate."""
    ar, ai, br, bi = a[..., 0], a[..., 1], b[..., 0], b[..., 1]
    real, imaginary = tg.sum(ar * br + ai * bi, 0), tg.sum(ai * br - ar * bi, 0)
    return (real * real + imaginary * imaginary) / (tg.sum(ar * ar + ai * ai, 0) * tg.sum(br * br + bi * bi, 0))


def torch_coherence(a, b):
    ar, ai, br, bi = a[..., 0], a[..., 1], b[..., 0], b[..., 1]
    real, imaginary = (ar * br + ai * bi).sum(0), (ai * br - ar * bi).sum(0)
    return (real * real + imaginary * imaginary) / ((ar * ar + ai * ai).sum(0) * (br * br + bi * bi).sum(0))


@tg.jit
def overlap_add(frames, window, HOP: tg.Const[int] = 160):
    """Windowed frames back to a signal. Each hop of it has parts of several frames."""
    channels, count, length = frames.shape
    reach = tg.cdiv(length, HOP)
    out = tg.create_tensor([channels, (count - 1) * HOP + length], tg.f32)
    for c, i in tg.spmd(channels, count + reach - 1):
        total = tg.full([HOP], 0.0)
        for back in range(max(0, i - count + 1), min(reach, i + 1)):
            total += tg.load(frames, [c, i - back, back * HOP], [HOP], pad=0) * tg.load(
                window, [back * HOP], [HOP], pad=0
            )
        tg.store(total, [c, i * HOP], out)
    return out


def torch_overlap_add(frames, window):
    _, count, length = frames.shape
    return F.fold((frames * window).mT, (1, (count - 1) * 160 + length), (1, length), stride=(1, 160))[:, 0, 0]


WORKLOADS = [
    Workload(fir_filter, torch_fir_filter, fir_inputs, (2, 70, 5), (2, 16000, 16), (7, 480001, 31), convolved),
    Workload(
        mixed_power,
        torch_mixed_power,
        lambda *shape: (torch.randn(*shape, 2), 2.0**-6),
        (2, 1030),
        (2, 8192),
        (3, 700001),
    ),
    Workload(
        envelope,
        torch_envelope,
        lambda *shape: (torch.randn(shape), 0.5, 0.0625),
        (9, 67),
        (128, 32),
        (1001, 1003),
        compiles=False,
    ),
    Workload(
        mel_spectrogram,
        torch_mel_spectrogram,
        mel_inputs,
        (9, 4, 8, 3),
        (100, 64, 256, 40),
        (3001, 100, 400, 80),
        mel_by_fft,
    ),
    Workload(
        frame_features,
        torch_frame_features,
        lambda channels, frames, size: (torch.randn(channels, frames * size), size),
        (2, 5, 19),
        (2, 100, 160),
        (7, 2003, 441),
    ),
    Workload(decimate, torch_decimate, fir_inputs, (2, 70, 5), (2, 16000, 24), (7, 480001, 25), strided_convolution),
    Workload(beamform, torch_beamform, beam_inputs, (2, 3, 37), (4, 8, 4000), (19, 24, 48001)),
    Workload(
        speech_features,
        torch_speech_features,
        lambda *shape: (torch.randn(shape),),
        (2, 9, 19),
        (1, 300, 80),
        (23, 1499, 80),
    ),
    Workload(
        interpolate,
        torch_interpolate,
        lambda channels, samples, taps: (torch.randn(channels, samples), torch.randn(taps, 4)),
        (2, 70, 5),
        (2, 4000, 8),
        (6, 120001, 12),
    ),
    Workload(denoise, torch_denoise, lambda *shape: (torch.randn(*shape, 2), 0.3), (5, 19), (100, 129), (3001, 513)),
    Workload(
        mix_down,
        torch_mix_down,
        lambda tracks, samples: (torch.randn(tracks, samples), torch.rand(tracks, 2) / 4),
        (3, 37),
        (8, 4800),
        (12, 480001),
    ),
    Workload(
        onsets,
        torch_onsets,
        lambda *shape: (torch.rand(shape), torch.rand(shape[-1])),
        (2, 5, 37),
        (1, 100, 257),
        (7, 1201, 513),
    ),
    Workload(demodulate, discriminator, lambda *shape: (torch.randn(*shape, 2),), (2, 37), (2, 8192), (5, 480001)),
    Workload(
        despike,
        torch_despike,
        lambda *shape: (torch.randint(-99, 99, shape).float(), 50.5),
        (2, 37),
        (4, 5000),
        (19, 150001),
    ),
    Workload(
        coherence, torch_coherence, lambda *shape: tuple(torch.randn(2, *shape, 2)), (5, 19), (50, 257), (3001, 513)
    ),
    Workload(
        overlap_add,
        torch_overlap_add,
        lambda *shape: (torch.randn(shape), torch.hann_window(shape[2])),
        (2, 5, 400),
        (1, 100, 400),
        (7, 1501, 400),
    ),
]
