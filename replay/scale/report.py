"""The answer of `scale` for the terminal."""

from collections.abc import Iterator

from rich.text import Text

from allotrace.replay.scale.prediction import Point, Prediction
from allotrace.terminal import printable
from allotrace.units import format_bytes

_LISTED = 12


def render_prediction(prediction: Prediction) -> Iterator[Text]:
    fixed, linear, square = prediction.terms
    parts = [f"{format_bytes(fixed)} fixed", f"{format_bytes(round(linear))} for each sample"]
    if square:
        parts.append(f"{format_bytes(round(square)) if square >= 1024 else f'{square:g} B'} times the size squared")
    lines = [f"Live at the peak: {', '.join(parts[:-1])} and {parts[-1]}."]
    if point := prediction.at:
        verdict = "" if prediction.room.bytes is None else ", which fits" if point.fits else ", which does not fit"
        lines.append(f"At {point.size:,}: {_figures(point)}{verdict}.")
    yield Text("\n".join(lines))

    if point := prediction.largest:
        text = Text(f"The largest size that fits is {point.size:,}", "bold") + Text(f": {_figures(point)}.", "not bold")
        which = "Every size" if prediction.step == 1 else f"One size in {prediction.step:,}"
        tried = f"{which} from {prediction.tried_from:,} up was tried"
        if misses := prediction.not_fitting:
            listed = ", ".join(map(str, misses[-_LISTED:])) + (
                f" and {len(misses) - _LISTED:,} more" if len(misses) > _LISTED else ""
            )
            text += Text(
                f"\n{tried}. These smaller ones do not fit, as their gaps fall differently: {listed}.",
                "not bold yellow",
            )
        elif prediction.tried_from < point.size:
            text += Text(f"\n{tried}, and all the smaller ones fit.", "not bold")
        yield text
    elif prediction.room.bytes is None:
        yield Text("For the largest size that fits, give --device-memory.", "bold")
    else:
        yield Text("No size fits." if prediction.is_bounded else "Managed memory sets no largest size.", "bold red")
    notices = [
        f"Replayed on a model of {prediction.mr}. {prediction.matched_share:.1%} of the allocations were matched.",
        prediction.room.sentence,
    ]
    yield Text("\n".join(map(printable, notices + prediction.notices)), "dim")


def _figures(point: Point) -> str:
    return f"{format_bytes(point.peak_live_bytes)} live and {format_bytes(point.peak_reserved_bytes)} reserved"
