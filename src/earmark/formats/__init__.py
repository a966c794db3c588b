"""Label files and score files.

`reading` knows which format a file has, and hands it to `tables` or to its tool's reader. Those
of tables make events through `records`. `writing` does the same the other way. `score_files` reads
and writes frame scores.
"""
