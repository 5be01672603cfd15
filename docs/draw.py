"""Draws the pictures of the manual from the ops' output: python docs/draw.py"""

from pathlib import Path

import jax
import numpy as np

import jaxops

CELL, GAP, MARGIN = 30, 34, 34
COLOURS = ("#9ecae9", "#ffbf79", "#a1d99b", "#d4b9e8")


def text(x: float, y: float, words: object) -> str:
    return f'<text x="{x:g}" y="{y:g}">{words}</text>'


def cell(x: float, y: float, colour: str, label: object) -> str:
    box = (
        f'<rect x="{x:g}" y="{y:g}" width="{CELL}" height="{CELL}" fill="{colour}" stroke="#666"/>'
    )
    return box + text(x + CELL / 2, y + CELL / 2 + 4, label)


def svg(width: int, height: int, parts: list[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" text-anchor="middle">'
    )
    background = f'<rect width="{width}" height="{height}" fill="white"/>'
    return "\n".join([opening, background, *parts, "</svg>\n"])


def shuffle_picture(channels: int = 12, groups: int = 3) -> str:
    """Channels before and after, coloured by group, with a line for each move."""
    sources = jaxops.channel_shuffle(np.arange(channels), groups, "C").tolist()
    top, bottom, width = MARGIN, MARGIN + 110, channels * CELL + 2 * MARGIN
    parts = [
        text(width / 2, top - 12, "x"),
        text(width / 2, bottom + CELL + 22, f"channel_shuffle(x, groups={groups})"),
    ]
    for target, source in enumerate(sources):
        colour = COLOURS[source // (channels // groups)]
        start, end = MARGIN + source * CELL, MARGIN + target * CELL
        line = f"M{start + CELL // 2} {top + CELL}L{end + CELL // 2} {bottom}"
        parts.append(f'<path d="{line}" stroke="{colour}" stroke-width="2.5"/>')
        parts += [cell(start, top, colour, source), cell(end, bottom, colour, source)]
    return svg(width, bottom + CELL + MARGIN, parts)


def shift_picture(frames: int = 4, channels: int = 4) -> str:
    """A clip and its three shifts. Each cell shows the frame that its value comes from."""
    clip = np.repeat(np.arange(1, frames + 1)[:, None], channels, axis=1)
    panels = {
        "x": clip,
        'convention="paddle"': jaxops.temporal_shift(clip, data_format="TC"),
        'convention="mit"': jaxops.temporal_shift(clip, data_format="TC", convention="mit"),
        "causal=True": jaxops.temporal_shift(clip, data_format="TC", causal=True),
    }
    left, bottom, pitch = 84, MARGIN + channels * CELL, frames * CELL + GAP
    parts = [text(42, MARGIN + c * CELL + 19, f"channel {c}") for c in range(channels)]
    for index, (title, values) in enumerate(panels.items()):
        x = left + index * pitch
        parts.append(text(x + frames * CELL / 2, MARGIN - 12, title))
        parts.append(text(x + frames * CELL / 2, bottom + 20, "time &#8594;"))
        for (t, c), frame in np.ndenumerate(np.asarray(values)):
            colour, label = (COLOURS[frame - 1], "ABCD"[frame - 1]) if frame else ("white", 0)
            parts.append(cell(x + t * CELL, MARGIN + c * CELL, colour, label))
    return svg(left + len(panels) * pitch - GAP // 2, bottom + MARGIN, parts)


def segment_picture() -> str:
    """Rows and their ids, with a line from each row to the segment that it is added to."""
    data, ids = [3, 1, 4, 2, 5, 9, 7], [0, 0, 1, 3, 1, 3, -1]
    sums = jaxops.segment_sum(data, ids).tolist()
    left, pitch, top, bottom = 190, CELL + 14, 20 + CELL, 160
    first = left + (len(data) - len(sums)) * pitch // 2
    labels = {top - 11: "ids", top + 19: "data", bottom + 19: "segment_sum(data, ids)"}
    parts = [text(left / 2, y, words) for y, words in labels.items()]
    for row, (value, segment) in enumerate(zip(data, ids, strict=True)):
        x, colour = left + row * pitch, COLOURS[segment] if segment >= 0 else "white"
        parts += [text(x + CELL / 2, top - 11, segment), cell(x, top, colour, value)]
        if segment < 0:
            parts.append(text(x + CELL / 2, top + CELL + 18, "padding"))
        else:
            line = f"M{x + CELL // 2} {top + CELL}L{first + segment * pitch + CELL // 2} {bottom}"
            parts.append(f'<path d="{line}" stroke="{colour}" stroke-width="2.5"/>')
    for segment, value in enumerate(sums):
        x = first + segment * pitch
        parts += [
            cell(x, bottom, COLOURS[segment], value),
            text(x + CELL / 2, bottom + CELL + 18, segment),
        ]
    parts.append(text(left / 2, bottom + CELL + 18, "segment"))
    return svg(left + len(data) * pitch + MARGIN, bottom + CELL + MARGIN, parts)


def overview_picture() -> str:
    """The README's example: two clips after each of its three ops, coloured by channel."""
    x, clips = np.arange(1, 21).reshape(5, 4), np.array([0, 0, 0, 1, 1])
    shifted = jaxops.temporal_shift(x, data_format="TC", segment_ids=clips)
    shuffled = jaxops.channel_shuffle(shifted, 2, "TC")
    before, after = range(4), jaxops.channel_shuffle(np.arange(4), 2, "C").tolist()
    frames = MARGIN + np.arange(5) * CELL + clips * GAP // 2  # the top of each row
    middles = jaxops.segment_mean(frames, clips).tolist()
    panels = {
        "x": (x, frames, before),
        "temporal_shift": (shifted, frames, before),
        "channel_shuffle": (shuffled, frames, after),
        "segment_pool": (jaxops.segment_pool(shuffled, clips, "SUM"), middles, after),
    }
    left, pitch, bottom = 64, 4 * CELL + GAP, frames[-1] + CELL
    parts = [text(left / 2, y + 19, f"clip {clip}") for clip, y in enumerate(middles)]
    for index, (title, (values, tops, channels)) in enumerate(panels.items()):
        start = left + index * pitch
        parts.append(text(start + 2 * CELL, MARGIN - 12, title))
        if index:
            parts += [text(start - GAP / 2, y + 19, "&#8594;") for y in middles]
        for (row, column), value in np.ndenumerate(np.asarray(values)):
            colour = COLOURS[channels[column]] if value else "white"
            parts.append(cell(start + column * CELL, tops[row], colour, value))
    width = left + len(panels) * pitch - GAP // 2
    parts.append(text(width / 2, bottom + 22, "A row is a frame, and a colour is a channel."))
    return svg(width, bottom + MARGIN, parts)


def halo_picture(columns: int = 6, rows: int = 2, parts: int = 3) -> str:
    """A grid whose nodes read their neighbours, and the table that each of its parts then holds."""
    grid = np.arange(columns * rows).reshape(columns, rows)
    links = np.hstack([[grid[:-1].ravel(), grid[1:].ravel()], [grid[:, 0], grid[:, 1]]])
    graph = jaxops.partition_graph(links.ravel(), links[::-1].ravel(), grid.size, parts)
    by_part = jax.tree.map(lambda leaf: leaf.reshape(parts, -1), graph)
    tables = jax.vmap(lambda g: g.with_halo(g.node_ids + 1, "d") - 1, axis_name="d")(by_part)
    own, size = graph.nodes_per_part, tables.shape[1]

    left, pitch, top = 84, CELL + 14, MARGIN + rows * (CELL + 14) + GAP
    across = (size * CELL + GAP // 2 - CELL) // (columns - 1)
    corners = [(left + n // rows * across, MARGIN + n % rows * pitch) for n in range(grid.size)]
    drawn = [text(left / 2, MARGIN + pitch, "graph")]
    for ends in links.T:
        line = "L".join(f"{corners[n][0] + CELL // 2} {corners[n][1] + CELL // 2}" for n in ends)
        drawn.append(f'<path d="M{line}" stroke="#666" stroke-width="2"/>')
    drawn += [cell(*corner, COLOURS[node // own], node) for node, corner in enumerate(corners)]
    starts = [left + row * CELL + (row >= own) * (GAP // 2) for row in range(size)]
    drawn.append(text(left + own * CELL / 2, top - 10, "own rows"))
    drawn.append(text(starts[own] + (size - own) * CELL / 2, top - 10, "halo"))
    for part, table in enumerate(tables.tolist()):
        y = top + part * pitch
        drawn.append(text(left / 2, y + 19, f"device {part}"))
        for x, node in zip(starts, table, strict=True):
            drawn.append(
                cell(x, y, *((COLOURS[node // own], node) if node >= 0 else ("white", "")))
            )
    width, bottom = starts[-1] + CELL + MARGIN, top + parts * pitch
    drawn.append(text(width / 2, bottom + 10, "A colour is a part, and white is padding."))
    return svg(width, bottom + MARGIN, drawn)


if __name__ == "__main__":
    images = Path(__file__).parent / "images"
    images.mkdir(exist_ok=True)
    (images / "channel-shuffle.svg").write_text(shuffle_picture())
    (images / "temporal-shift.svg").write_text(shift_picture())
    (images / "segment-sum.svg").write_text(segment_picture())
    (images / "halo.svg").write_text(halo_picture())
    (images / "overview.svg").write_text(overview_picture())
