"""Statistics and searches over tables."""

import torch
import torch.nn.functional as F

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def nearest_centre(points, centres):
    distance = tg.sum(centres * centres, 1) - 2 * (points @ centres.T)
    return tg.argmin(distance, 1), tg.amin(distance, 1) + tg.sum(points * points, 1)


def torch_nearest_centre(points, centres):
    least, index = torch.addmm((centres * centres).sum(1), points, centres.T, alpha=-2).min(1)
    return index, least + (points * points).sum(1)


def centre_inputs(points, centres, width):
    """Whole numbers, so that no rounding decides a tie."""
    return (4 * torch.randn(points, width)).round(), (4 * torch.randn(centres, width)).round()


@tg.jit
def column_summary(table, ROWS: tg.Const[int] = 128, COLUMNS: tg.Const[int] = 16):
    """The mean, deviation and maximum of each column, leaving out NaN."""
    n, width = table.shape
    out = tg.create_tensor([3, width], tg.f32)
    for j in tg.spmd(tg.cdiv(width, COLUMNS)):
        count, total, squares = (tg.full([1, COLUMNS], 0.0) for _ in range(3))
        top = tg.full([1, COLUMNS], -float("inf"))
        for i in range(0, n, ROWS):
            x = tg.load(table, [i, j * COLUMNS], [ROWS, COLUMNS])
            missing = tg.isnan(x)
            clean = tg.where(missing, 0.0, x)
            count += tg.col_sum(tg.where(missing, 0.0, 1.0))
            total += tg.col_sum(clean)
            squares += tg.col_sum(clean * clean)
            top = tg.maximum(top, tg.col_max(tg.where(missing, -float("inf"), x)))
        mean = total / count
        tg.store(tg.concat([mean, tg.sqrt(squares / count - mean * mean), top], 0), [0, j * COLUMNS], out)
    return out


def torch_column_summary(table):
    missing = table.isnan()
    clean, count = table.masked_fill(missing, 0), (~missing).sum(0)
    mean = clean.sum(0) / count
    deviation = ((clean * clean).sum(0) / count - mean * mean).sqrt()
    return torch.stack([mean, deviation, table.masked_fill(missing, -torch.inf).amax(0)])


def table_inputs(rows, width):
    """Some columns of a wider table."""
    return (torch.randn(rows, width + 3).masked_fill_(torch.rand(rows, width + 3) < 0.05, torch.nan)[:, 2:-1],)


@tg.jit
def group_means(keys, values, groups: int, BLOCK: tg.Const[int] = 4096):
    """The mean of the positive values for each key."""
    sums, counts = tg.full([groups], 0.0), tg.full([groups], 0.0)
    for i in tg.spmd(tg.cdiv(keys.shape[0], BLOCK)):
        key, value = tg.load(keys, [i * BLOCK], [BLOCK]), tg.load(values, [i * BLOCK], [BLOCK])
        tg.scatter_update(sums, key, tg.maximum(value, 0), atomic="add")
        tg.scatter_update(counts, key, tg.where(value > 0, 1.0, 0.0), atomic="add")
    return sums / tg.maximum(counts, 1)


def torch_group_means(keys, values, groups):
    sums = values.new_zeros(groups).index_add_(0, keys, values.relu())
    return sums / values.new_zeros(groups).index_add_(0, keys, (values > 0).to(values.dtype)).clamp(min=1)


@tg.jit
def option_prices(spot, strike, years, volatility, rate: float):
    """Black and Scholes's call and put."""
    spread = volatility * tg.sqrt(years)
    d = (tg.log(spot / strike) + (rate + volatility * volatility / 2) * years) / spread
    discounted = strike * tg.exp(-rate * years)
    call = spot * (1 + tg.erf(d * 0.5**0.5)) / 2 - discounted * (1 + tg.erf((d - spread) * 0.5**0.5)) / 2
    return call, call - spot + discounted


def torch_option_prices(spot, strike, years, volatility, rate):
    spread = volatility * years.sqrt()
    d = ((spot / strike).log() + (rate + volatility * volatility / 2) * years) / spread
    discounted = strike * (-rate * years).exp()
    call = spot * (1 + (d * 0.5**0.5).erf()) / 2 - discounted * (1 + ((d - spread) * 0.5**0.5).erf()) / 2
    return call, call - spot + discounted


@tg.jit
def rolling_scores(x, window: int, BLOCK: tg.Const[int] = 1024):
    """How many deviations the last value of each window lies from the window's mean."""
    series, count = x.shape[0], x.shape[1] - window + 1
    out = tg.create_tensor([series, count], tg.f32)
    for s, i in tg.spmd(series, tg.cdiv(count, BLOCK)):
        total, squares = tg.full([BLOCK], 0.0), tg.full([BLOCK], 0.0)
        for k in range(window):
            value = tg.load(x, [s, i * BLOCK + k], [BLOCK], pad=0)
            total, squares = total + value, squares + value * value
        mean, last = total / window, tg.load(x, [s, i * BLOCK + window - 1], [BLOCK], pad=0)
        tg.store((last - mean) * tg.rsqrt(squares / window - mean * mean), [s, i * BLOCK], out)
    return out


def torch_rolling_scores(x, window):
    shifts = [x[:, k : k + x.shape[1] - window + 1] for k in range(window)]
    mean, squares = sum(shifts) / window, sum(shift * shift for shift in shifts) / window
    return (shifts[-1] - mean) * (squares - mean * mean).rsqrt()


@tg.jit
def density(queries, samples, width: float, BQ: tg.Const[int] = 16, BS: tg.Const[int] = 1024):
    """A Gaussian kernel's estimate, without its constant factor."""
    out = tg.create_tensor(queries.shape, tg.f32)
    for i in tg.spmd(tg.cdiv(queries.shape[0], BQ)):
        q, total = tg.load(queries, [i * BQ], [BQ]), tg.full([BQ], 0.0)
        for j in range(0, samples.shape[0], BS):
            z = (q[:, None] - tg.load(samples, [j], [BS])) * (1 / width)
            total += tg.sum(tg.exp(-0.5 * z * z), 1)
        tg.store(total / samples.shape[0], [i * BQ], out)
    return out


def torch_density(queries, samples, width):
    z = (queries[:, None] - samples) * (1 / width)
    return (-0.5 * z * z).exp().mean(1)


@tg.jit
def market_betas(prices, market):
    """Regresses each column's daily log returns on the market's. Gives the slopes and the residual deviations."""
    returns = tg.log(prices[1:] / prices[:-1])
    y, x = returns - tg.mean(returns, 0), (market - tg.mean(market))[:, None]
    beta = tg.sum(x * y, 0) / tg.sum(x * x)
    return beta, tg.sqrt(tg.mean((y - beta * x) ** 2, 0))


def torch_market_betas(prices, market):
    returns = (prices[1:] / prices[:-1]).log()
    y, x = returns - returns.mean(0), (market - market.mean())[:, None]
    beta = (x * y).sum(0) / (x * x).sum()
    return beta, (y - beta * x).square().mean(0).sqrt()


@tg.jit
def price_bars(prices, volumes, BARS: tg.Const[int] = 32):
    """For [bars, ticks], each bar's open, high, low, close and volume-weighted price."""
    bars, ticks = prices.shape
    out = tg.create_tensor([bars, 5], tg.f32)
    for i in tg.spmd(tg.cdiv(bars, BARS)):
        p, v = tg.load(prices, [i * BARS, 0], [BARS, ticks]), tg.load(volumes, [i * BARS, 0], [BARS, ticks])
        weighted = tg.row_sum(p * v) / tg.row_sum(v)
        tg.store(tg.concat([p[:, :1], tg.row_max(p), tg.row_min(p), p[:, -1:], weighted]), [i * BARS, 0], out)
    return out


def torch_price_bars(prices, volumes):
    weighted = (prices * volumes).sum(1) / volumes.sum(1)
    return torch.stack([prices[:, 0], prices.amax(1), prices.amin(1), prices[:, -1], weighted], 1)


@tg.jit
def ranking_pulls(scores, grades):
    """For each query's documents, the gradient of a logistic loss over the pairs that have different grades."""
    order = tg.clamp(grades[:, :, None] - grades[:, None, :], -1, 1)
    return tg.sum(-order * tg.sigmoid(-order * (scores[:, :, None] - scores[:, None, :])), 2)


def torch_ranking_pulls(scores, grades):
    order = (grades[:, :, None] - grades[:, None, :]).clamp(-1, 1)
    return (-order * (-order * (scores[:, :, None] - scores[:, None, :])).sigmoid()).sum(2)


@tg.jit
def asian_payoffs(noise, drift: float, volatility: float, strike: float, PATHS: tg.Const[int] = 512):
    """An option on the mean price of each path. The noise is [steps, paths]."""
    steps, paths = noise.shape
    out = tg.create_tensor([paths], tg.f32)
    for i in tg.spmd(tg.cdiv(paths, PATHS)):
        price, total = tg.full([PATHS], 1.0), tg.full([PATHS], 0.0)
        for t in range(steps):
            price *= tg.exp(drift + volatility * tg.load(noise, [t, i * PATHS], [PATHS]))
            total += price
        tg.store(tg.relu(total / steps - strike), [i * PATHS], out)
    return out


def torch_asian_payoffs(noise, drift, volatility, strike):
    price, total = 1, 0
    for row in noise:
        price = price * (drift + volatility * row).exp()
        total = total + price
    return (total / len(noise) - strike).relu()


@tg.jit
def heat_map(x, y, bins: int, BLOCK: tg.Const[int] = 2048):
    """Counts points of the unit square in a grid of cells."""
    counts = tg.full([bins * bins], 0)
    for i in tg.spmd(tg.cdiv(x.shape[0], BLOCK)):
        row, column = (tg.clamp(tg.cast(tg.load(t, [i * BLOCK], [BLOCK]) * bins, tg.i32), 0, bins - 1) for t in (y, x))
        tg.scatter_update(counts, row * bins + column, 1, atomic="add")
    return counts


def torch_heat_map(x, y, bins):
    row, column = ((t * bins).int().clamp(0, bins - 1) for t in (y, x))
    return row.new_zeros(bins * bins).index_add_(0, row * bins + column, torch.ones_like(row))


@tg.jit
def clean_table(table, limit: float):
    """Gives each column's missing values its mean, standardises it, and clips outliers."""
    missing = tg.isnan(table)
    mean = tg.sum(tg.where(missing, 0.0, table), 0) / tg.sum(~missing, 0)
    centred = tg.where(missing, 0.0, table - mean)
    return tg.clamp(centred * tg.rsqrt(tg.mean(centred * centred, 0)), -limit, limit)


def torch_clean_table(table, limit):
    missing = table.isnan()
    centred = torch.where(missing, 0.0, table - torch.where(missing, 0.0, table).sum(0) / (~missing).sum(0))
    return (centred * centred.square().mean(0).rsqrt()).clamp(-limit, limit)


@tg.jit
def sessions(times, gap: int, BLOCK: tg.Const[int] = 1024):
    """For sorted times in milliseconds, each one's hour of the day, and whether it comes after a pause."""
    hours, starts = tg.create_tensor(times.shape, tg.i32), tg.create_tensor(times.shape, tg.bool)
    for i in tg.spmd(tg.cdiv(times.shape[0], BLOCK)):
        now, before = (tg.load(times, [i * BLOCK - back], [BLOCK], pad=0) for back in (0, 1))
        tg.store(now // 3_600_000 % 24, [i * BLOCK], hours)
        tg.store(now - before > gap, [i * BLOCK], starts)
    return hours, starts


def torch_sessions(times, gap):
    return (times // 3_600_000 % 24).int(), times - F.pad(times, (1, -1)) > gap


@tg.jit
def pinball_losses(forecasts, actual, levels):
    """The mean loss of each quantile of [series, horizon, quantiles] forecasts."""
    error = actual[..., None] - forecasts
    return tg.mean(tg.maximum(levels * error, (levels - 1) * error), (0, 1))


def torch_pinball_losses(forecasts, actual, levels):
    error = actual[..., None] - forecasts
    return (levels * error).maximum((levels - 1) * error).mean((0, 1))


@tg.jit
def pearson_residuals(counts):
    """How far each count in a table lies from what independence would give, and each row's sum of squares."""
    expected = tg.row_sum(counts) * tg.sum(counts, 0) / tg.sum(counts)
    residuals = (counts - expected) * tg.rsqrt(expected)
    return residuals, tg.sum(residuals * residuals, 1)


def torch_pearson_residuals(counts):
    expected = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum()
    residuals = (counts - expected) * expected.rsqrt()
    return residuals, residuals.square().sum(1)


@tg.jit
def most_alike(queries, items):
    """The ten best cosines of each query."""
    cosines = (queries @ items.T) * tg.rsqrt(tg.row_sum(queries * queries)) * tg.rsqrt(tg.sum(items * items, 1))
    return tg.topk(cosines, 10)[0]


def torch_most_alike(queries, items):
    return ((queries @ items.T) / queries.norm(dim=1, keepdim=True) / items.norm(dim=1)).topk(10).values


@tg.jit
def gradient_bins(bins, gradients, ROWS: tg.Const[int] = 4096):
    """For each feature of a boosted tree, the sum of the gradients in each of its bins, and of those below."""
    features, rows = bins.shape
    out = tg.full([features, 256], 0.0)
    for feature in tg.spmd(features):
        for start in range(0, rows, ROWS):
            own = tg.load(bins, [feature, start], [ROWS])
            tg.scatter_update(out[feature], own, tg.load(gradients, [start], [ROWS]), atomic="add")
    return tg.cumsum(out, 1)


def torch_gradient_bins(bins, gradients):
    out = gradients.new_zeros(len(bins), 256)
    return out.scatter_add_(1, bins.long(), gradients.expand(bins.shape)).cumsum(1)


WORKLOADS = [
    Workload(nearest_centre, torch_nearest_centre, centre_inputs, (37, 5, 9), (1024, 16, 32), (50021, 100, 50)),
    Workload(column_summary, torch_column_summary, table_inputs, (131, 19), (1000, 32), (100003, 57)),
    Workload(
        group_means,
        torch_group_means,
        lambda n, groups: (torch.randint(groups, (n,)), torch.randn(n), groups),
        (70, 5),
        (10000, 24),
        (2000003, 1001),
    ),
    Workload(
        option_prices, torch_option_prices, lambda n: (*(torch.rand(4, n) + 0.3), 0.03), (37,), (10000,), (2000003,)
    ),
    Workload(
        rolling_scores,
        torch_rolling_scores,
        lambda *sizes: (torch.randn(sizes[:2]), sizes[2]),
        (2, 70, 9),
        (8, 2500, 14),
        (503, 6007, 20),
    ),
    Workload(
        density, torch_density, lambda *counts: (*map(torch.randn, counts), 0.75), (19, 37), (100, 1000), (1001, 10007)
    ),
    Workload(
        market_betas,
        torch_market_betas,
        lambda days, n: (torch.rand(days + 1, n) + 1, torch.randn(days)),
        (9, 37),
        (252, 100),
        (2519, 1503),
    ),
    Workload(
        price_bars, torch_price_bars, lambda *shape: tuple(torch.rand(2, *shape) + 1), (35, 19), (390, 60), (50021, 60)
    ),
    Workload(
        ranking_pulls,
        torch_ranking_pulls,
        lambda *shape: (torch.randn(shape), torch.randint(5, shape).float()),
        (3, 19),
        (32, 40),
        (509, 100),
    ),
    Workload(
        asian_payoffs,
        torch_asian_payoffs,
        lambda *shape: (torch.randn(shape), 0.001, 0.05, 0.9),
        (3, 37),
        (12, 4000),
        (24, 200003),
    ),
    Workload(
        heat_map,
        torch_heat_map,
        lambda n, bins: (*torch.rand(2, n), bins),
        (70, 4),
        (10000, 16),
        (2000003, 128),
        tolerance=0,
    ),
    Workload(
        clean_table, torch_clean_table, lambda *shape: (*table_inputs(*shape), 3.0), (131, 19), (1000, 24), (100003, 43)
    ),
    Workload(
        sessions,
        torch_sessions,
        lambda n: (1_700_000_000_000 + torch.randint(90_000, (n,)).cumsum(0), 60_000),
        (37,),
        (10000,),
        (2000003,),
        tolerance=0,
    ),
    Workload(
        pinball_losses,
        torch_pinball_losses,
        lambda *shape: (torch.randn(shape), torch.randn(shape[:2]), torch.rand(shape[2])),
        (3, 5, 9),
        (100, 24, 9),
        (10007, 48, 9),
    ),
    Workload(
        pearson_residuals,
        torch_pearson_residuals,
        lambda *shape: (torch.randint(9, shape).float(),),
        (9, 37),
        (100, 200),
        (2701, 1303),
    ),
    Workload(
        most_alike,
        torch_most_alike,
        lambda q, n, d: (torch.randn(q, d), torch.randn(n, d)),
        (3, 37, 19),
        (4, 1000, 96),
        (23, 50021, 120),
    ),
    Workload(
        gradient_bins,
        torch_gradient_bins,
        lambda f, n: (torch.randint(256, (f, n), dtype=torch.uint8), torch.randn(n)),
        (3, 37),
        (12, 2000),
        (29, 200003),
    ),
]
