"""A chart of rates: a row for each scenario, and a dot for each broker, on a logarithmic scale."""

import math
from html import escape

WIDTH, LABEL_WIDTH, ROW_HEIGHT, TOP_MARGIN = 760, 160, 24, 56
COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#be123c"]
TICKS = ["1", "10", "100", "1k", "10k", "100k", "1M", "10M", "100M", "1G"]


def render_chart(brokers: list[str], rates: dict[str, dict[str, float]]) -> str:
    """Returns the chart as SVG. `rates` is keyed by scenario, then by broker."""
    logs = [math.log10(rate) for row in rates.values() for rate in row.values()]
    low, high = math.floor(min(logs)), math.floor(max(logs)) + 1
    bottom = TOP_MARGIN + ROW_HEIGHT * len(rates)

    def compute_x(log: float) -> int:
        return round(LABEL_WIDTH + (log - low) / (high - low) * (WIDTH - LABEL_WIDTH - 30))

    def render_dot(broker: str, left: int, top: int) -> str:
        colour = COLOURS[brokers.index(broker) % len(COLOURS)]
        return f'<circle cx="{left}" cy="{top}" r="5" fill="{colour}" fill-opacity="0.85"/>'

    parts = [f'<rect width="{WIDTH}" height="{bottom + 44}" fill="white"/>']
    for index, broker in enumerate(brokers):
        left = LABEL_WIDTH + 110 * index
        parts += [render_dot(broker, left, 20), render_text(left + 10, 24, broker, "start")]
    for power in range(low, high + 1):
        parts.append(
            f'<path d="M{compute_x(power)} {TOP_MARGIN - 14}V{bottom - 8}" stroke="#e5e7eb"/>'
        )
        parts.append(render_text(compute_x(power), bottom + 8, TICKS[power], "middle"))
    parts.append(
        render_text((WIDTH + LABEL_WIDTH) // 2, bottom + 30, "deliveries per second", "middle")
    )
    for index, (scenario, row) in enumerate(rates.items()):
        top = TOP_MARGIN + ROW_HEIGHT * index
        x_by_broker = {broker: compute_x(math.log10(rate)) for broker, rate in row.items()}
        x_min, x_max = min(x_by_broker.values()), max(x_by_broker.values())
        parts.append(render_text(LABEL_WIDTH - 14, top + 4, scenario, "end"))
        parts.append(f'<path d="M{x_min} {top}H{x_max}" stroke="#9ca3af"/>')
        parts += [render_dot(broker, left, top) for broker, left in x_by_broker.items()]
    frame = f'viewBox="0 0 {WIDTH} {bottom + 44}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def render_text(left: int, top: int, label: str, anchor: str) -> str:
    return (
        f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="#1f2937">{escape(label)}</text>'
    )
