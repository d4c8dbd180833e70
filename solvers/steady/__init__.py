"""Steady problems on any discretisation: Newton's method, continuation, and the choice among several states.

adaptive            One pass: solves, estimates each cell's error and refines, until the mesh is fine enough.
branch_selection    Chooses the state, on the first pass only. Where the equations degenerate at rest, as
                    diff(h*h_x, x) does at h = 0, it starts from a state above that.
continuation        Follows the branch from weak data by a Newton homotopy, or by the Reynolds number where there is an
                    odd order, and relaxes in pseudo-time. An easy problem takes one step.
stability, inertia  One linear solve by the maximum principle, or Arnoldi's method with shifts. A growth rate counts
                    once a finer mesh confirms it.
newton_corrector    Damped Newton's method. `step_limiter` cuts its steps short of poles, of the ends of a root's or a
                    logarithm's range, and of a change of sign in a diffusivity. A removable 0/0 is no barrier.
solvability         Tells from two passes that a problem has no solution or infinitely many.
descriptions        The notes, and their guesses.
"""
