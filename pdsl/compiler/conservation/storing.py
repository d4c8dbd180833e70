"""The loop that decides which values of each cell's history to keep.

A front passes most cells once, so nearly all of a history is a straight line in time. A value is dropped while one line
from the last that was kept passes within an allowance of all values since. This is the fan method of Gardenhire
(Redundancy reduction, the key to adaptive telemetry, National Telemetering Conference, 1964).

For field k, `field k` holds the newest value and `last k` the one before. The fan starts at `anchor k`, at the time
`anchored k`, and holds the slopes from `shallowest k` to `steepest k`.
"""

from pdsl.numerics.loops import Loop
from pdsl.numerics.tracing import load, maximum, minimum, scalar, where


def recording_loops(fields: int) -> dict[str, Loop]:
    """For each field, the loop that opens or narrows the fans, and sets `keep` to 1 where the last value must stay."""
    return {f"record {index}": _recording(index) for index in range(fields)}


def _recording(index: int) -> Loop:
    time, before, allowance = scalar("time"), scalar("time before"), scalar(f"allowance {index}")
    names = [f"{name} {index}" for name in ("anchor", "anchored", "shallowest", "steepest")]
    anchor, anchored, shallowest, steepest = map(load, names)
    value, last = load(f"field {index}"), load(f"last {index}")
    rise, run = value - anchor, time - anchored
    fits = (rise >= shallowest * run) & (rise <= steepest * run)
    # At a frame every value is kept exactly. One that has not changed needs only a closed fan for that.
    is_frame = scalar("frame") > 0.5
    fits = (
        where(is_frame, where(abs(rise) + abs(last - anchor) > 0.0, 0.0, scalar("started")), where(fits, 1.0, 0.0))
        > 0.5
    )
    start, started = where(fits, anchor, last), where(fits, anchored, before)
    inverse = 1.0 / (time - started)
    reach = where(fits & is_frame, 0.0, allowance)
    lower, upper = ((value - start + sign * reach) * inverse for sign in (-1.0, 1.0))
    fan = where(fits, maximum(shallowest, lower), lower), where(fits, minimum(steepest, upper), upper)
    return Loop(dict(zip(names, (start, started, *fan))) | {"keep": where(fits, 0.0, 1.0)})
