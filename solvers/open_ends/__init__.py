"""Bounds that move or are infinite, for every method: the problem is solved on a box and read back from it.

on_box            An interval that moves is mapped to [0, 1], by `pdsl.language.coordinate_maps`.
dominant_balance  An infinite end is first cut off beyond the last place where the dominant term of any sum changes, in
                  the data or in the balance of the equation, so that a distant source is not missed.
truncation        The cut moves out until each field has settled before it. One that is over a hundred times as far as
                  the solution's own length is reached by the stretching x = L sinh(y).
tails             What lies beyond the cut is summed as a geometric series.
truncation_error  That counts toward the error, which is measured over the part where the solution varies.
"""
