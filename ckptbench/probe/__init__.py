"""What runs inside a user's job, under `ckptbench record`.

The job's Python imports a copy of this package as `ckptbench_probe`. So it uses only the standard
library of Python 3.8, and relative imports. It watches, and decides nothing.
"""
