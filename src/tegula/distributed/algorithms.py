"""The collectives, in Tegula. Each function is the program of one channel, on flat tensors.

In one *step* a rank puts data into its peers' slots, and then `meet`s them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tegula as tg
from tegula.distributed import links, primitives

Value = Any


class Link(NamedTuple):
    """One channel's part of the collectives' window, and what this collective is."""

    steps: Value  # [1]: how many the channel has taken
    flags: Value  # [side, sender, word]
    slots: Value  # [side, sender, element], or in a ring [side, element]
    rank: Value
    size: int
    is_spread: bool  # over several hosts
    channel: Value
    channels: Value
    tag: Value
    name: str


class Rule(NamedTuple):
    """How the ranks' parts become one: by operators for two of them and for rows, or by taking that of the `root`."""

    combine: Value = None
    fold: Value = None
    root: Value = None


@tg.jit
def meet(link: Value, stride: Value = 1) -> Value:
    """Ends a step with every rank, or with those at the distances 1, 1 + `stride` and so on. Returns its side."""
    step = link.steps[0]
    link.steps[0] = step + 1
    for distance in range(1, link.size, stride):
        links.tell(link, step, (link.rank + distance) % link.size)
    for distance in range(1, link.size, stride):
        links.hear(link, step, (link.rank - distance) % link.size)
    return step % 2


@tg.jit
def pieces(link: Value, count: Value, length: Value) -> Value:
    """Where this channel's pieces start. It has at least one, so that ranks that disagree find out."""
    share = tg.cdiv(tg.cdiv(count, length), link.channels) * length
    first = link.channel * share
    return range(first, max(min(first + share, count), first + 1), length)


@tg.jit
def send(link: Value, peer: Value, part: Value) -> None:
    primitives.put(links.fitted(link.slots[link.steps[0] % 2, link.rank], part), peer, part)


@tg.jit
def barrier(link: Value) -> None:
    meet(link)


@tg.jit
def offer(link: Value, peer: Value, part: Value, rule: Value) -> None:
    """Sends a part, unless `total` will do without it."""
    if rule.root == link.rank if rule.root is not None else link.size != 2 or peer != link.rank:
        send(link, peer, part)


@tg.jit
def total(link: Value, side: Value, own: Value, rule: Value) -> Value:
    """What the parts that were offered to this rank come to. The order of two operands does not matter."""
    rows = links.fitted(link.slots[side], own)
    if rule.root is not None:
        return rows[rule.root]
    return rule.combine(own, rows[(link.rank + 1) % 2]) if link.size == 2 else rule.fold(rows, 0)


@tg.jit
def in_one_step(link: Value, x: Value, out: Value, rule: Value) -> None:
    """Each rank offers every rank all that it has."""
    width = link.slots.shape[2]
    for start in pieces(link, x.shape[0], width):
        own = links.cut(x, start, width)
        for distance in range(link.size):
            offer(link, (link.rank + distance) % link.size, own, rule)
        links.fitted(out[start:], own)[...] = total(link, meet(link), own, rule)


@tg.jit
def in_two_steps(link: Value, x: Value, out: Value, rule: Value) -> None:
    """Each rank totals its own share of a piece, and then the others get that.

    Within a host they fetch it from the slots that they had filled, so that a cache line carries data each time that
    it passes from one core to another. Between hosts a put is the quicker.
    """
    length = link.size * link.slots.shape[2]
    for start in pieces(link, x.shape[0], length):
        share = tg.cdiv(links.cut(x, start, length).shape[0], link.size)
        for distance in range(link.size):
            peer = (link.rank + distance) % link.size
            offer(link, peer, links.cut(x, start + peer * share, share), rule)
        own, side = links.cut(x, start + link.rank * share, share), meet(link)
        result = links.fitted(link.slots[side, (link.rank + 1) % link.size], own)
        result[...] = total(link, side, own, rule)
        links.fitted(out[start + link.rank * share :], own)[...] = result
        for distance in range(1 if link.is_spread else 2, link.size):
            peer = (link.rank + distance) % link.size
            if link.is_spread:
                send(link, peer, result)
            else:
                links.fitted(link.slots[side, peer], own)[...] = result
        last = meet(link)
        for distance in range(1, link.size):
            peer = (link.rank + distance) % link.size
            theirs = links.cut(out, start + peer * share, share)
            if link.is_spread:
                theirs[...] = links.fitted(link.slots[last, peer], theirs)
            else:
                primitives.get(theirs, peer, links.fitted(link.slots[side, link.rank], theirs))


@tg.jit
def round_a_ring(link: Value, x: Value, out: Value, combine: Value, sums: Value) -> None:
    """Each share goes round once to be combined, in the slots `sums` of a wider type, and once more to be known."""
    length, right, neighbours = link.size * sums.shape[1], (link.rank + 1) % link.size, max(link.size - 2, 1)
    for start in pieces(link, x.shape[0], length):
        size = tg.cdiv(links.cut(x, start, length).shape[0], link.size)

        def share(whole: Value, behind: Value, start: Value = start, size: Value = size) -> Value:
            return links.cut(whole, start + (link.rank - behind) % link.size * size, size)

        own = share(x, 0)
        primitives.put(links.fitted(sums[link.steps[0] % 2], own), right, own)
        for behind in range(1, link.size):
            own = share(x, behind)
            partial = combine(links.fitted(sums[meet(link, neighbours)], own), tg.cast(own, sums.dtype))
            if behind < link.size - 1:
                primitives.put(links.fitted(sums[link.steps[0] % 2], own), right, partial)
            else:
                links.fitted(share(out, behind), own)[...] = partial
        for behind in range(link.size - 1):
            known = share(out, behind - 1)
            primitives.put(links.fitted(link.slots[link.steps[0] % 2], known), right, known)
            new = share(out, behind)
            new[...] = links.fitted(link.slots[meet(link, neighbours)], new)


@tg.jit
def scatter_totals(link: Value, x: Value, out: Value, rule: Value, rows: Value, row: Value) -> None:
    """`x` has `rows` of `row` elements, which are shared out as by `np.array_split`."""
    width, each, extra = link.slots.shape[2], rows // link.size, rows % link.size

    def share(rank: Value) -> Value:
        return links.cut(x, (rank * each + min(rank, extra)) * row, (each + int(rank < extra)) * row)

    for start in pieces(link, tg.cdiv(rows, link.size) * row, width):
        for distance in range(link.size):
            peer = (link.rank + distance) % link.size
            offer(link, peer, links.cut(share(peer), start, width), rule)
        own = links.cut(share(link.rank), start, width)
        links.fitted(out[start:], own)[...] = total(link, meet(link), own, rule)


@tg.jit
def exchange(link: Value, x: Value, out: Value, count: Value, stride: Value) -> None:
    """Rank `p` gets `count` elements of `x` from `p * stride` on, in this rank's part of its `out`."""
    width = link.slots.shape[2]
    for start in pieces(link, count, width):
        size = min(count - start, width)
        for distance in range(1, link.size):
            peer = (link.rank + distance) % link.size
            send(link, peer, links.cut(x, peer * stride + start, size))
        own = links.cut(out, link.rank * count + start, size)
        own[...] = links.fitted(x[link.rank * stride + start :], own)
        side = meet(link)
        for distance in range(1, link.size):
            peer = (link.rank - distance) % link.size
            theirs = links.cut(out, peer * count + start, size)
            theirs[...] = links.fitted(link.slots[side, peer], theirs)
