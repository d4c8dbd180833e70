"""Initial value problems on any discretisation: Radau IIA steps, with a mesh that adapts on the way.

A march is one integration over the span of time. `marching` runs it, by the `integrator` and `radau_step`. Steps end at
every switch and every row of a table, and time is counted from the last one, so a step may be far shorter than the
rounding of t. `long_records` takes hundreds of steps at once, for equations that are linear, of first order in time and
with constant coefficients, and that have at most 300 unknowns, no mode that grows or rings, and evenly spaced rows.
`exponential_integrator` fills in the steps of semilinear equations by explicit substeps, where that is quicker.

Two marches would agree if both missed the same thing. So these are prevented directly:

pole_crossings   A step across a pole. It stops short of a denominator's zero, unless the singularity is removable.
root_branches    An algebraic field that changes to another root where two come close. Steps close in on the bend.
switches         A threshold that is crossed only between two stages. The step ends where it is furthest across.
integrator       A narrow peak that depends on the solution. A step or a cell is cut if the term's enclosure goes far
                 beyond what its nodes show.
error_control    A quick ripple too small to matter in its field, which a force or a squared speed magnifies. The first
                 step after a break is short enough to show it, and where it could be felt, speeds may not jump.

A seed is a disturbance far below tol that may grow to decide the answer. A march that may have dropped one is repeated.

sensitivity      For ODEs, the factor by which an error at each time reaches the answer divides that step's tolerance,
                 and what rounding grows to is added to the estimate. Where the factor passes 100, steps end at every
                 kink. Elsewhere only a kink before the first stage cuts a step, since its estimate cannot see that.
dispersion       The growth of every wavelength, as in Swift-Hohenberg, Cahn-Hilliard and Turing's patterns.
growth           The grid resolves the waves that gain over two e-folds. A field that fades and returns has its relative
                 error controlled.
spectrum         Steps resolve the fastest growing mode. If it oscillates they do so from the start, as a slow passage
                 through a Hopf point needs.
integrator       An iteration goes on by the factor that a seed could grow by, up to a million.
initial_mesh     With integrals of a field, the initial state and the sources are resolved to twelve digits.

A march that breaks down is tried again before `breakdown` blames the solution:

retries          If errors could have grown to the solution's size well before, as ahead of a Fisher front, the grid
                 resolves the growing waves four times over. A blow-up is reported only if two tries agree on its time
                 to 0.03%, or to a third of a looser tol.
soft_start       In the first 1% of the time after the start or a switch, as under a diffusivity exp(6*w) with a sudden
                 wall value, conditions come in gradually, and each cell is resolved however thin it is.
"""
