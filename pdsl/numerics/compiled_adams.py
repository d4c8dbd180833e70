"""The steps of `adams` as a C loop, for rates that are polynomials in the variables.

Four runs at a time stay in vector registers for a whole block of steps, and each frame is written once, to its place in
the result. A state is (variables, copies, runs). A member is one copy of one run.
"""

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from pdsl.numerics.cores import side_by_side, thread_count
from pdsl.numerics.polynomials import Floats

_LANES = 4  # members in a vector: 256 bits, which other processors split
_STEPS_A_THREAD = 100_000  # of members: fewer take less time than waking a thread does
_LOOP = """
typedef double lanes __attribute__((vector_size(8 * LANES)));
typedef long long whole;
#define EACH(k, count) for (whole k = 0; k < (count); k++)
#define UNROLLED(k, count) _Pragma("GCC unroll 8") EACH(k, count)

static inline void rates(const lanes *restrict y, const lanes *restrict c, lanes *restrict f) { RATES }

/* `table` is (rows, members). Its rows are the state, the ORDER latest rates, the misses, and the coefficients.
   `targets` has each member's place in the result, and `places` each variable's within a frame, or -1. */
void steps(double *table, const double *predictor, const double *corrector, double *result, const whole *targets,
           const whole *places, whole members, whole stride, whole count, whole first, whole last) {
    for (whole member = first; member < last; member += LANES) {
        lanes rows[ROWS], guess[SIZE], known[SIZE], slope[SIZE];
        lanes *y = rows, *past = y + SIZE, *misses = past + ORDER * SIZE, *c = misses + SIZE;
        double *to[LANES];
        EACH(lane, LANES) { /* Spare lanes repeat the last member. */
            whole own = member + lane < last ? member + lane : last - 1;
            EACH(row, ROWS) rows[row][lane] = table[row * members + own];
            to[lane] = result + targets[own];
        }
        EACH(step, count) {
            /* The rates are a ring, whose oldest row is that of `step`. */
            UNROLLED(v, SIZE) {
                lanes predicted = y[v] + predictor[0] * past[step % ORDER * SIZE + v], corrected = y[v];
                UNROLLED(k, ORDER - 1) {
                    lanes rate = past[(step + k + 1) % ORDER * SIZE + v];
                    predicted += predictor[k + 1] * rate;
                    corrected += corrector[k] * rate;
                }
                guess[v] = predicted, known[v] = corrected;
            }
            rates(guess, c, slope);
            UNROLLED(v, SIZE) y[v] = known[v] + corrector[ORDER - 1] * slope[v];
            rates(y, c, past + step % ORDER * SIZE);
            UNROLLED(v, SIZE) if (places[v] >= 0)
                UNROLLED(lane, LANES) to[lane][step * stride + places[v]] = y[v][lane];
            if ((count - 1 - step) % CHECKED == 0) EACH(v, SIZE) EACH(lane, LANES) {
                double miss = __builtin_fabs(guess[v][lane] - y[v][lane]);
                misses[v][lane] = miss <= misses[v][lane] ? misses[v][lane] : miss;
            }
        }
        for (whole lane = 0; lane < LANES && member + lane < last; lane++)
            EACH(row, ROWS) table[row * members + member + lane] = rows[row][lane];
    }
}
"""


def source(rates: Sequence[str], coefficients: int, order: int, checked: int) -> str:
    """The loop for these rates, which are written in C over the variables `y[k]` and the coefficients `c[k]`.

    The method has that `order`, and one step in `checked` has its miss recorded.
    """
    settings = {"LANES": _LANES, "SIZE": len(rates), "ORDER": order, "CHECKED": checked}
    settings["ROWS"] = (order + 2) * len(rates) + coefficients
    assignments = " ".join(f"f[{number}] = {rate};" for number, rate in enumerate(rates))
    return "".join(f"#define {name} {value}\n" for name, value in [*settings.items(), ("RATES", assignments)]) + _LOOP


class CompiledSteps:
    """Takes blocks of Adams steps by the compiled `source`. `coefficients` are (coefficients, members)."""

    longest = 4096  # steps in a block, between two reports of progress

    def __init__(self, library: ctypes.CDLL, coefficients: Floats, predictor: Floats, corrector: Floats) -> None:
        self._function = library.steps
        self._function.restype = None
        self._function.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_longlong] * 5
        self._coefficients = coefficients
        self._weights = predictor, corrector

    def __call__(
        self, state: Floats, slopes: Floats, _: Floats, result: Floats, kept: Sequence[int]
    ) -> tuple[Floats, Floats, Floats]:
        """As `adams.ArraySteps`. The rates do not read the time."""
        size, copies, runs = state.shape
        count = result.shape[1]
        members = copies * runs
        rows = np.concatenate([state[None], slopes, np.zeros_like(state)[None]])
        table = np.ascontiguousarray(np.concatenate([rows.reshape(-1, members), self._coefficients]), float)
        by_run, by_frame, by_variable, by_copy = (stride // result.itemsize for stride in result.strides)
        targets = np.add.outer(by_copy * np.arange(copies), by_run * np.arange(runs)).astype(np.int64)
        places = np.full(size, -1, np.int64)
        places[list(kept)] = by_variable * np.arange(len(kept))
        assert result.dtype == float and result.shape == (runs, count, len(kept), copies) and by_variable >= 0

        # These pointers keep their arrays alive, should Ctrl-C leave a thread running.
        pointers = [array.ctypes for array in (table, *self._weights, result, targets, places)]
        call = partial(self._function, *pointers, members, by_frame, count)
        threads = max(min(thread_count(), members * count // _STEPS_A_THREAD, members // _LANES), 1)
        cuts = [members * part // threads for part in range(threads + 1)]
        side_by_side([partial(call, *ends) for ends in pairwise(cuts)])
        rows = table[: len(rows) * size].reshape(rows.shape)
        return rows[0], np.roll(rows[1:-1], -count, 0), rows[-1]
