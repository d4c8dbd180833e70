"""What is read off a solution: the errors of values, extremes and crossings.

The companion is the second approximation that checked the answer. A value's `local_error` is its largest difference
from the companion close to the point, plus the companion's own error. Near a singularity both miss much the same part,
so `extrapolation` adds that. The error of an extreme also includes whatever its search could not rule out.
"""
