"""Heads map a state's features to a return distribution for each action.

In shapes, B is the batch size, F the number of features, A the number of actions, and N or M the
number of atoms or quantiles.

Saved models store the import path of the head class and the names of its submodules, parameters and
persistent buffers, so these are part of the file format.
"""
