"""Relative tolerances that several modules share."""

# Two actions are tied if their values agree to this relative precision.
TIE_TOLERANCE = 1e-12

# Bounds on floating-point rounding error, relative to the magnitude of the values.
# The error of a solved linear system, or of a converged value iteration.
SOLVER_ROUNDING = 1e-14
# The error of one backup, r + γz.
BACKUP_ROUNDING = 2.0**-46
# The error that accumulates over the steps of an episode.
ACCUMULATED_ROUNDING = 1e-12
# Episodes are truncated once the remaining return is at most this fraction of the largest return.
TRUNCATION_TOLERANCE = 1e-9
