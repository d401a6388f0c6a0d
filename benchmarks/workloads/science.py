"""Stencils and particles."""

import torch
import torch.nn.functional as F

import tegula as tg
from benchmarks.workloads.workload import Workload


@tg.jit
def heat_step(u, out: tg.Mut[tg.Tensor], rate: float):
    centre = u[1:-1, 1:-1]
    out[1:-1, 1:-1] = centre + rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


def torch_heat_step(u, out, rate):
    centre = u[1:-1, 1:-1]
    out[1:-1, 1:-1] = centre + rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


@tg.jit
def gravity(position, mass, BI: tg.Const[int] = 32, BJ: tg.Const[int] = 256):
    """Each body's acceleration. Positions are [n, 3]."""
    n = position.shape[0]
    out = tg.create_tensor([n, 3], tg.f32)
    for i in tg.spmd(tg.cdiv(n, BI)):
        here = tg.load(position, [i * BI, 0], [BI, 3])
        ax, ay, az = tg.full([BI, 1], 0.0), tg.full([BI, 1], 0.0), tg.full([BI, 1], 0.0)
        for j in range(0, n, BJ):
            there = tg.load(position, [j, 0], [BJ, 3]).T
            dx, dy, dz = there[0:1] - here[:, 0:1], there[1:2] - here[:, 1:2], there[2:3] - here[:, 2:3]
            inverse = tg.rsqrt(dx * dx + dy * dy + dz * dz + 0.01)
            pull = tg.load(mass, [j], [BJ]) * inverse * inverse * inverse
            ax, ay, az = ax + tg.row_sum(pull * dx), ay + tg.row_sum(pull * dy), az + tg.row_sum(pull * dz)
        tg.store(tg.concat([ax, ay, az]), [i * BI, 0], out)
    return out


def torch_gravity(position, mass):
    dx, dy, dz = (axis - axis[:, None] for axis in position.T.contiguous())
    pull = mass * torch.rsqrt(dx * dx + dy * dy + dz * dz + 0.01) ** 3
    return torch.stack([(pull * d).sum(1) for d in (dx, dy, dz)], 1)


@tg.jit
def wave_step(now, before: tg.Mut[tg.Tensor], speed):
    """In three dimensions. The next field replaces the one before."""
    u = now[1:-1, 1:-1, 1:-1]
    around = now[:-2, 1:-1, 1:-1] + now[2:, 1:-1, 1:-1] + now[1:-1, :-2, 1:-1] + now[1:-1, 2:, 1:-1]
    around = around + now[1:-1, 1:-1, :-2] + now[1:-1, 1:-1, 2:]
    before[1:-1, 1:-1, 1:-1] = 2 * u - before[1:-1, 1:-1, 1:-1] + speed[1:-1, 1:-1, 1:-1] * (around - 6 * u)


def torch_wave_step(now, before, speed):
    u = now[1:-1, 1:-1, 1:-1]
    around = now[:-2, 1:-1, 1:-1] + now[2:, 1:-1, 1:-1] + now[1:-1, :-2, 1:-1] + now[1:-1, 2:, 1:-1]
    around = around + now[1:-1, 1:-1, :-2] + now[1:-1, 1:-1, 2:]
    before[1:-1, 1:-1, 1:-1] = 2 * u - before[1:-1, 1:-1, 1:-1] + speed[1:-1, 1:-1, 1:-1] * (around - 6 * u)


@tg.jit
def sparse_product(starts, columns, values, x, BLOCK: tg.Const[int] = 32):
    """A matrix in compressed rows, times a vector."""
    y = tg.create_tensor([starts.shape[0] - 1], tg.f32)
    for row in tg.spmd(y.shape[0]):
        total, end = 0.0, starts[row + 1]
        for at in range(starts[row], end, BLOCK):
            total += tg.sum(tg.load(values[:end], [at], [BLOCK]) * x[tg.load(columns[:end], [at], [BLOCK])])
        y[row] = total
    return y


def torch_sparse_product(starts, columns, values, x):
    return F.embedding_bag(
        columns, x[:, None], starts, mode="sum", per_sample_weights=values, include_last_offset=True
    )[:, 0]


def compressed_product(starts, columns, values, x):
    return torch.sparse_csr_tensor(starts, columns, values, (len(x), len(x)), check_invariants=False) @ x


def sparse_inputs(n, longest):
    starts = F.pad(torch.randint(longest, (n,)).cumsum(0), (1, 0)).int()
    return starts, torch.randint(n, (int(starts[-1]),)).int(), torch.randn(int(starts[-1])), torch.randn(n)


@tg.jit
def reaction_step(u, v, feed: float, kill: float):
    """Gray and Scott's two chemicals, on a grid that wraps round."""
    rate = u * v * v
    return u + 0.16 * laplacian(u, tg.concat) - rate + feed * (1 - u), v + 0.08 * laplacian(v, tg.concat) + rate - (
        feed + kill
    ) * v


def laplacian(x, join):
    vertical = join([x[-1:], x[:-1]], 0) + join([x[1:], x[:1]], 0)
    return vertical + join([x[:, -1:], x[:, :-1]], 1) + join([x[:, 1:], x[:, :1]], 1) - 4 * x


def torch_reaction_step(u, v, feed, kill):
    rate = u * v * v
    return u + 0.16 * laplacian(u, torch.cat) - rate + feed * (1 - u), v + 0.08 * laplacian(v, torch.cat) + rate - (
        feed + kill
    ) * v


@tg.jit
def pendulums(angle, speed, dt: float, steps: int, BLOCK: tg.Const[int] = 256):
    """Many damped pendulums, stepped through time."""
    angles, speeds = tg.create_tensor(angle.shape, tg.f32), tg.create_tensor(angle.shape, tg.f32)
    for i in tg.spmd(tg.cdiv(angle.shape[0], BLOCK)):
        a, w = tg.load(angle, [i * BLOCK], [BLOCK]), tg.load(speed, [i * BLOCK], [BLOCK])
        for _ in range(steps):
            w -= dt * (9.81 * tg.sin(a) + 0.1 * w)
            a += dt * w
        tg.store(a, [i * BLOCK], angles)
        tg.store(w, [i * BLOCK], speeds)
    return angles, speeds


def torch_pendulums(angle, speed, dt, steps):
    for _ in range(steps):
        speed = speed - dt * (9.81 * angle.sin() + 0.1 * speed)
        angle = angle + dt * speed
    return angle, speed


@tg.jit
def burgers_step(u, ratio: float):
    """Finite volumes along each row, with limited slopes and Rusanov's flux."""
    back, ahead = u[:, 1:-1] - u[:, :-2], u[:, 2:] - u[:, 1:-1]
    slope = (tg.maximum(tg.minimum(back, ahead), 0) + tg.minimum(tg.maximum(back, ahead), 0)) / 2
    left, right = (u[:, 1:-1] + slope)[:, :-1], (u[:, 1:-1] - slope)[:, 1:]
    flux = (left * left + right * right) / 4 - tg.maximum(tg.abs(left), tg.abs(right)) * (right - left) / 2
    return u[:, 2:-2] - ratio * (flux[:, 1:] - flux[:, :-1])


def torch_burgers_step(u, ratio):
    back, ahead = u[:, 1:-1] - u[:, :-2], u[:, 2:] - u[:, 1:-1]
    slope = (back.minimum(ahead).clamp(min=0) + back.maximum(ahead).clamp(max=0)) / 2
    left, right = (u[:, 1:-1] + slope)[:, :-1], (u[:, 1:-1] - slope)[:, 1:]
    flux = (left * left + right * right) / 4 - left.abs().maximum(right.abs()) * (right - left) / 2
    return u[:, 2:-2] - ratio * (flux[:, 1:] - flux[:, :-1])


@tg.jit
def shallow_water(h, p, q, ratio: float):
    """A step of Lax and Friedrichs for the depth and the two momenta, without the border."""
    return lax_friedrichs(h, p, q, ratio)


def lax_friedrichs(h, p, q, ratio):
    def step(u, f, g):
        mean = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        return mean - ratio * (f[1:-1, 2:] - f[1:-1, :-2] + g[2:, 1:-1] - g[:-2, 1:-1])

    pressure, shear = 4.9 * h * h, p * q / h
    return step(h, p, q), step(p, p * p / h + pressure, shear), step(q, shear, q * q / h + pressure)


@tg.jit
def vorticity(velocity):
    """The size of the curl of a [3, X, Y, Z] field, without the border; and half its mean square."""
    square = squared_curl(velocity)
    return tg.sqrt(square), tg.mean(square, keepdims=True) / 2


def squared_curl(velocity):
    dx = velocity[:, 2:, 1:-1, 1:-1] - velocity[:, :-2, 1:-1, 1:-1]
    dy = velocity[:, 1:-1, 2:, 1:-1] - velocity[:, 1:-1, :-2, 1:-1]
    dz = velocity[:, 1:-1, 1:-1, 2:] - velocity[:, 1:-1, 1:-1, :-2]
    return ((dy[2] - dz[1]) ** 2 + (dz[0] - dx[2]) ** 2 + (dx[1] - dy[0]) ** 2) / 4


def torch_vorticity(velocity):
    square = squared_curl(velocity)
    return square.sqrt(), square.mean((0, 1, 2), keepdim=True) / 2


@tg.jit
def advect(c, u, v, ratio: float):
    """Carries a concentration through the faces of a staggered grid, from the upwind side."""
    return upwind(c, u, v, ratio, tg.where)


def upwind(c, u, v, ratio, where):
    across, down = u * where(u > 0, c[1:-1, :-1], c[1:-1, 1:]), v * where(v > 0, c[:-1, 1:-1], c[1:, 1:-1])
    return c[1:-1, 1:-1] - ratio * (across[:, 1:] - across[:, :-1] + down[1:] - down[:-1])


def torch_advect(c, u, v, ratio):
    return upwind(c, u, v, ratio, torch.where)


def face_inputs(h, w):
    return torch.rand(h + 2, w + 2), torch.randn(h, w + 1), torch.randn(h + 1, w), 0.1


@tg.jit
def push_particles(velocity, electric, magnetic, dt: float, BLOCK: tg.Const[int] = 256):
    """Boris's step for [n, 3] velocities, given the fields at the particles."""
    out = tg.create_tensor(velocity.shape, velocity.dtype)
    for i in tg.spmd(tg.cdiv(velocity.shape[0], BLOCK)):
        v, e, b = (tg.load(x, [i * BLOCK, 0], [BLOCK, 3]) for x in (velocity, electric, magnetic))
        v, t = v + dt / 2 * e, dt / 2 * b
        turned = v + cross(v + cross(v, t, tg.concat), 2 * t / (1 + tg.row_sum(t * t)), tg.concat)
        tg.store(turned + dt / 2 * e, [i * BLOCK, 0], out)
    return out


def cross(a, b, join):
    return join(
        [a[:, j : j + 1] * b[:, k : k + 1] - a[:, k : k + 1] * b[:, j : j + 1] for j, k in ((1, 2), (2, 0), (0, 1))], 1
    )


def torch_push_particles(velocity, electric, magnetic, dt):
    v, t = velocity + dt / 2 * electric, dt / 2 * magnetic
    turned = v + cross(v + cross(v, t, torch.cat), 2 * t / (1 + (t * t).sum(1, keepdim=True)), torch.cat)
    return turned + dt / 2 * electric


@tg.jit
def potential(points, atoms, charges, screening: float):
    """Yukawa's potential at each of [n, 3] points."""
    offsets = points[:, None] - atoms
    distance = tg.sqrt(tg.sum(offsets * offsets, -1) + 0.01)
    return tg.sum(charges * tg.exp(-screening * distance) / distance, 1)


def torch_potential(points, atoms, charges, screening):
    distance = ((points[:, None] - atoms).square().sum(-1) + 0.01).sqrt()
    return (charges * (-screening * distance).exp() / distance).sum(1)


@tg.jit
def diffuse_layers(u, rate: float, BH: tg.Const[int] = 8, BW: tg.Const[int] = 128):
    """A step of the heat equation in a box that is cold outside. Each block marches through the layers."""
    D, H, W = u.shape
    out = tg.create_tensor(u.shape, u.dtype)
    for i, j in tg.spmd(tg.cdiv(H, BH), tg.cdiv(W, BW)):
        below = tg.full([BH, BW], 0.0)
        for z in range(D):
            t = tg.load(u, [z, i * BH - 1, j * BW - 1], [BH + 2, BW + 2], pad=0)
            here, above = t[1:-1, 1:-1], tg.load(u, [z + 1, i * BH, j * BW], [1, BH, BW], pad=0)[0]
            around = t[:-2, 1:-1] + t[2:, 1:-1] + t[1:-1, :-2] + t[1:-1, 2:] + below + above
            tg.store(here + rate * (around - 6 * here), [z, i * BH, j * BW], out)
            below = here
    return out


def torch_diffuse_layers(u, rate):
    t = F.pad(u, [1] * 6)
    around = t[:-2, 1:-1, 1:-1] + t[2:, 1:-1, 1:-1] + t[1:-1, :-2, 1:-1] + t[1:-1, 2:, 1:-1]
    return u + rate * (around + t[1:-1, 1:-1, :-2] + t[1:-1, 1:-1, 2:] - 6 * u)


@tg.jit
def spring_energies(position, ends, lengths, BLOCK: tg.Const[int] = 256):
    """Each spring joins two of the [n, 3] points."""
    out = tg.create_tensor(lengths.shape, tg.f32)
    for i in tg.spmd(tg.cdiv(lengths.shape[0], BLOCK)):
        pairs = tg.load(ends, [i * BLOCK, 0], [BLOCK, 2])
        offsets = position[pairs[:, 0]] - position[pairs[:, 1]]
        stretch = tg.sqrt(tg.sum(offsets * offsets, 1)) - tg.load(lengths, [i * BLOCK], [BLOCK])
        tg.store(stretch * stretch / 2, [i * BLOCK], out)
    return out


def torch_spring_energies(position, ends, lengths):
    return ((position[ends[:, 0]] - position[ends[:, 1]]).square().sum(1).sqrt() - lengths).square() / 2


def spring_inputs(points, springs):
    return torch.randn(points, 3), torch.randint(points, (springs, 2)), torch.rand(springs)


@tg.jit
def lorenz_step(state, dt: float):
    """The midpoint rule for an ensemble of [n, 3] states."""
    return state + dt * lorenz(state + dt / 2 * lorenz(state, tg.concat), tg.concat)


def lorenz(state, join):
    x, y, z = state[:, 0:1], state[:, 1:2], state[:, 2:3]
    return join([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)


def torch_lorenz_step(state, dt):
    return state + dt * lorenz(state + dt / 2 * lorenz(state, torch.cat), torch.cat)


def divergence_and_curl(v):
    dx, dy, dz = (
        v[2:, 1:-1, 1:-1] - v[:-2, 1:-1, 1:-1],
        v[1:-1, 2:, 1:-1] - v[1:-1, :-2, 1:-1],
        v[1:-1, 1:-1, 2:] - v[1:-1, 1:-1, :-2],
    )
    a, b, c = dy[..., 2] - dz[..., 1], dz[..., 0] - dx[..., 2], dx[..., 1] - dy[..., 0]
    return (dx[..., 0] + dy[..., 1] + dz[..., 2]) / 2, (a * a + b * b + c * c) / 4


@tg.jit
def enstrophy(velocity):
    """The divergence and the squared curl of a field whose three components lie side by side."""
    return divergence_and_curl(velocity)


@tg.jit
def pair_forces(positions, neighbours, ATOMS: tg.Const[int] = 16, MOST: tg.Const[int] = 64):
    """Lennard-Jones forces from a list of each atom's neighbours."""
    forces = tg.create_tensor(positions.shape, tg.f32)
    for block in tg.spmd(tg.cdiv(len(positions), ATOMS)):
        own = tg.load(positions, [block * ATOMS, 0], [ATOMS, 3])
        others = tg.load(neighbours, [block * ATOMS, 0], [ATOMS, MOST])
        gaps = [own[:, k : k + 1] - positions[:, k][others] for k in range(3)]
        inverse = 1 / (gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2] + 1)
        sixth = inverse * inverse * inverse
        strength = 24 * inverse * sixth * (2 * sixth - 1)
        for k in range(3):
            tg.store(tg.row_sum(strength * gaps[k]), [block * ATOMS, k], forces)
    return forces


def torch_pair_forces(positions, neighbours):
    gaps = positions[:, None] - positions[neighbours]
    inverse = 1 / ((gaps * gaps).sum(-1, keepdim=True) + 1)
    sixth = inverse**3
    return (24 * inverse * sixth * (2 * sixth - 1) * gaps).sum(1)


def atom_inputs(atoms, each):
    near = (torch.arange(atoms)[:, None] + torch.randint(-500, 500, (atoms, each))) % atoms
    return torch.randn(atoms, 3), near.int()


WORKLOADS = [
    Workload(
        heat_step,
        torch_heat_step,
        lambda *shape: (torch.randn(shape), torch.zeros(shape), 0.2),
        (7, 37),
        (128, 128),
        (2001, 2003),
    ),
    Workload(gravity, torch_gravity, lambda n: (torch.randn(n, 3), torch.rand(n)), (37,), (256,), (3001,)),
    Workload(
        wave_step,
        torch_wave_step,
        lambda *shape: [torch.rand(shape, dtype=torch.float64) for _ in range(3)],
        (4, 5, 21),
        (32, 32, 32),
        (131, 127, 129),
    ),
    Workload(
        sparse_product, torch_sparse_product, sparse_inputs, (9, 50), (1000, 30), (100003, 60), compressed_product
    ),
    Workload(
        reaction_step,
        torch_reaction_step,
        lambda *shape: (*torch.rand(2, *shape), 0.035, 0.06),
        (7, 37),
        (128, 128),
        (1501, 1499),
    ),
    Workload(
        pendulums,
        torch_pendulums,
        lambda n, steps: (*torch.randn(2, n), 0.01, steps),
        (37, 3),
        (2000, 10),
        (300007, 12),
    ),
    Workload(
        burgers_step, torch_burgers_step, lambda *shape: (torch.randn(shape), 0.1), (3, 37), (16, 1024), (1001, 4003)
    ),
    Workload(
        shallow_water,
        lax_friedrichs,
        lambda *shape: (*(torch.rand(3, *shape) + 1), 0.05),
        (7, 37),
        (100, 100),
        (1201, 1403),
    ),
    Workload(
        vorticity, torch_vorticity, lambda *shape: (torch.randn(3, *shape),), (4, 5, 21), (32, 32, 32), (129, 131, 141)
    ),
    Workload(advect, torch_advect, face_inputs, (7, 37), (128, 128), (1501, 1703)),
    Workload(push_particles, torch_push_particles, lambda n: (*torch.randn(3, n, 3), 0.1), (37,), (2000,), (500009,)),
    Workload(
        potential,
        torch_potential,
        lambda n, m: (torch.randn(n, 3), torch.randn(m, 3), torch.rand(m), 0.5),
        (5, 37),
        (256, 100),
        (4099, 1003),
    ),
    Workload(
        diffuse_layers,
        torch_diffuse_layers,
        lambda *shape: (torch.randn(shape), 0.1),
        (3, 9, 21),
        (16, 32, 128),
        (65, 251, 253),
    ),
    Workload(spring_energies, torch_spring_energies, spring_inputs, (9, 37), (1000, 3000), (100003, 600011)),
    Workload(lorenz_step, torch_lorenz_step, lambda n: (torch.randn(n, 3), 0.01), (37,), (3000,), (700001,)),
    Workload(
        enstrophy,
        divergence_and_curl,
        lambda *shape: (torch.randn(*shape, 3),),
        (4, 5, 21),
        (20, 22, 34),
        (129, 125, 131),
    ),
    Workload(pair_forces, torch_pair_forces, atom_inputs, (37, 19), (500, 40), (50021, 57)),
]
