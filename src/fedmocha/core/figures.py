"""Figures as people read them."""

from decimal import Decimal

_LEAST_GAIN = 0.01


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.{0 if seconds >= 0.00995 else 1}f} ms"
    for limit, unit, name in ((100, 1, "s"), (6000, 60, "min"), (172800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / unit:.{int(seconds < 9.95 * unit)}f} {name}"
    return f"{seconds / 86400:.0f} days"


def size(octets: float) -> str:
    for name in ("B", "kB", "MB", "GB"):
        if octets < 999.5:
            return f"{octets:.3g} {name}"
        octets /= 1000
    return f"{octets:.3g} TB"


def scientific(value: float) -> str:
    """Two digits and a short exponent, as in 1e-3 and 4.2e-4. From 0.01 up, a plain decimal."""
    if value == 0 or 0.01 <= abs(value) < 99:
        return f"{value:.2g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"


def error_text(error: float, measure: str) -> str:
    if not measure.endswith(("RMSE", "loss")):
        return f"{error:.2%}"
    return f"{error:,.0f}" if error >= 1000 else f"{Decimal(f'{error:.4g}'):,f}"


def against_naive(error: float, naive: float, noise: float = 0.0) -> tuple[str, str]:
    """`better`, `tie` or `worse`, and that in words. A difference within `noise` is a tie."""
    gain = 1 - error / naive if naive else 0.0
    if gain >= _LEAST_GAIN and naive - error <= noise:
        return "tie", "not clearly better than"
    if gain >= _LEAST_GAIN:
        return "better", f"{min(gain, 0.99) if error else gain:.0%} less than"
    if error - naive > max(_LEAST_GAIN * naive, noise):
        return "worse", "worse than"
    return "tie", "no better than"


def beside_naive(
    error: float, naive: float, measure: str, noise: float = 0.0, *, forecasts: bool = False
) -> str:
    """Whether a model beats giving each device one answer for all of its rows."""
    answer = "mean" if measure.endswith("RMSE") else "commonest class"
    ours, theirs = error_text(error, measure), error_text(naive, measure)
    _, verdict = against_naive(error, naive, noise)
    rival = f"always giving each device's {answer}"
    if forecasts:
        rival = "the better of each device's last value and last season"
    return f"{measure} {ours}, {verdict} {rival} ({theirs})"


def found_text(found: int, rows: int, quoted_label: str) -> str:
    return f"It finds {found:,} of {count(rows, 'row')} of {quoted_label}."
