"""Unknown constants and functions, identified from measurements by maximum likelihood.

`fitting` runs a fit from end to end. It asks the solver for a `ForwardModel`, which predicts the readings and their
sensitivities, and is the only thing here that knows how the equations are solved.

discrete_model      For `fd` and `fem`: a frozen mesh and steps, with tangents or adjoints, whichever the counts make
                    cheaper. Readings that are linear in the unknowns need those only once a mesh. Terms that are not
                    polynomials are enclosed between the nodes at every trial. The steps are chosen again if they pass a
                    narrow peak or a pole, and are refined until the sensitivities settle too.
black_box           For any method, `ednn` included: differences of whole solves. Those that give the errors are
                    central. If their two sides disagree the solves are tightened, and failing that the fit is refused.
scheme_model        For `fv`: differences of passes on one coarse grid, for the search. `scheme_fit` then settles the
                    estimates on a fine one, by the linear models of `front_tangent`. A reading beside a jump
                    (`nearest_jumps`) tells only which side it is on (`jump_likelihood`).
(solvers.neural)    For `pinn` and `lagaris`: each step moves the weights together with the unknowns, and the network
                    grows when its residual on fresh points asks for it. Where its units cannot follow a constant, such
                    as a diffusivity at a corner, the final sensitivities come from networks trained on either side.

multistart          A cheap model gets four starts, and a costly one a single start. While the best fit does not look
                    like noise there are more, until six agree on a close fit that has no rival. A problem with an
                    unknown function gets one or two, and one that is linear in all its unknowns gets one.
starts              With `fd`, ODEs whose fields are all observed start by multiple shooting. Further starts first solve
                    for the constants that enter linearly, and half of them fit a time series from its beginning onward.
parameter_space     A function is a sum of cosines: 96 for one coordinate, 24 for one field, 16 x 16 for two arguments
                    and 7³ for three. It gets more, up to 384 or about 1,000, if the readings ask for them.
empirical_bayes     Its smoothness is that of the prior under which the readings are most probable, and its band is the
                    posterior's.
forward_error       The forward model is tightened until it agrees with fresh, audited solves at the estimates.

The residuals may change the model of the noise:

outliers            A reading is judged by the scatter of the others, or by the stated noise if that is larger. It must
                    also stand out from its twenty neighbours on either side.
variance_function   A column with nine readings more than the unknowns is tested, at a significance of 0.1%. From
                    three more, a Bayes factor tests for noise in proportion to the value. The estimates stay those of
                    least squares (`sandwich`), unless the noise is correlated too.
correlation         A series is one sensor's record in time, or a steady profile along one coordinate. Its drift is kept
                    if it passes Schwarz's criterion. Readings of one experiment at one time share one positive
                    correlation. Student's t gets as many degrees of freedom as the drift has independent values.
pattern             What is left widens the errors, by the readings' effective number.
"""
