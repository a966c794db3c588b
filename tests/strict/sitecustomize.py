"""Makes an error of each deprecation warning that points at Earmark's own code.

One library's warning about another is not ours to mend, and stays a warning.
"""

import warnings

DEPRECATIONS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
OWN_MODULES = r"earmark\b"

for category in DEPRECATIONS:
    warnings.filterwarnings("error", category=category, module=OWN_MODULES)
