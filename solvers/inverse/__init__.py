"""Unknown constants and functions, identified from measurements by maximum likelihood.

`fitting` runs a fit from end to end. It asks the solver for a `ForwardModel`, which predicts the readings and their
sensitivities, and is the only thing here that knows how the equations are solved.
"""
