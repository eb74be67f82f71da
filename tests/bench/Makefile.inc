EXTRA_DIST += $(wildcard $(srcdir)/tests/bench/*.py)
