"""One module for each solver under test, with a function `run(trial, **setup)`.

A runner is imported in its own solver's environment, before the clock starts. It calls `trial.start()` when the work
that it is charged for begins, and `trial.record(predict)` whenever it has an answer.
"""
