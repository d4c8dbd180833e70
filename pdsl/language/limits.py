"""Limits on input. Each lies well above real use, and keeps a refusal quick."""

FILE_BYTES = 10_000_000
TABLE_BYTES = 20_000_000
DATA_BYTES = 300_000_000
CELLS = 200_000_000  # of a file, with each row as long as the longest
EXPERIMENTS = 1000
FUNCTION_ARGUMENTS = 3
ITEMS = 1_000_000  # values in a file, with aliases expanded
LINES = 20_000  # of equations, of conditions, and of events
LINE_CHARACTERS = 50_000
NESTING = 60  # of brackets, calls and powers, with defined names substituted
TERMS = 50_000  # numbers, names and operations in one expression, with names substituted and derivatives taken
DIFFERENTIATED_TERMS = 5000  # in what is differentiated, so that the result is refused before it is made
CHAIN_RULE_TERMS = 200_000  # those terms, times the jet variables by each of which they are differentiated
FACTORS = 100  # in one product
DEFINITIONS = 20_000  # defined names, counted again inside each different integral
EXPONENT = 1000
DERIVATIVE_ORDER = 8
COORDINATES = 32
COMPARISONS = 2000  # in one inequality, with its names written out
RANK = 4  # indices of a tensor, as many as the tensor of elasticity has
COMPONENTS = 1024  # of a tensor
DETERMINANT_SIZE = 5  # a determinant's terms grow as the factorial of its rows
