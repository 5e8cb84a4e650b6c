"""The planner: chooses the degrees and the placement of weights. It asks no machine."""
