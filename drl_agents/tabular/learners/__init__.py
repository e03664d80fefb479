"""Learners turn samples into tables: by sweeps of a rule, by TD updates, or by planning."""
