"""Many runs of one problem at once, on any discretisation: `solve_batch` and `simulate`.

A run is the solution for one set of parameter values. Adaptive solves at each parameter's extremes, the `pilots`,
choose the mesh and the steps. All runs then take the same `passes`, each finer than the last. One that fails a check is
solved by itself, in `separate`:

passes      A finer pass agrees at the points asked for, except at the corners of the box.
check       No term has a narrow peak or a pole between the nodes, and no table is needed beyond its span.
growth      The mesh resolves every wave that outgrows longer ones, and the steps damp no mode that should grow.
marching    No kink lies between the start of an implicit step and its first stage. The step is cut there, up to twice.
steady      Newton's method reaches one state from rest and from the nearest pilot, and it is as stable as that pilot's.
audit       The extreme runs, the least accurate, and the central one if the problem is nonlinear, agree with audited
            solves of their own. If one does not, all are solved by themselves.

`fd` takes many runs at once in torch, by explicit steps for ODEs and smooth periodic problems that are not stiff. Other
discretisations take them one after another, with no meshing, adaptation or audit for each.

`simulate` has two shortcuts:

ode_runs        ODEs take explicit steps of order 8. Each term that is not a polynomial is enclosed along each step, so
                no run passes over a narrow pulse, a peak or a pole. `ode_audit` checks the extreme runs and the least
                stable one, over their start if they are chaotic or take over 300 steps. If they disagree with audited
                solves, the runs are made as a batch. So are stiff and implicit ODEs, and those that stick to a switch.
                Long records of `polynomial_rates` take compiled Adams steps.
sampled_passes  For a polynomial problem in time, or a linear steady one, the extreme runs and four more decide how fine
                a pass serves all. A run gets an estimate of its own all the same if small errors may grow in it, if one
                of those runs blows up, or if a field may grow back.
"""
