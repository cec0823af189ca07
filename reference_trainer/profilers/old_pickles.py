"""A checkpoint holds a pickled profiler if it was a hyperparameter. Release 0.1.0 pickled its parts by these paths."""

import sys

from spec.profiling import call_tree, node, profile, rows, trace

for _module in (call_tree, node, profile, rows, trace):
    sys.modules[f"{__package__}.{_module.__name__.rpartition('.')[2]}"] = _module
vars(call_tree)["_Outliving"] = call_tree.OpenSpan
