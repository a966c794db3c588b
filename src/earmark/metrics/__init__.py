"""One engine for every metric. `docs/metrics.md` has the definitions.

A lane is one class in one recording. Over all thresholds, a lane's detections form a tree
(`forests`). Each criterion (`intersections`, `collars`, `segments`) turns the trees into changes
of its counts (`tally`). Every curve, optimum, group and resample is a weighted sum of those.
"""
