python_modules = \
	src/python/ckptfs/__init__.py \
	src/python/ckptfs/_arguments.py \
	src/python/ckptfs/_arrays.py \
	src/python/ckptfs/_batch.py \
	src/python/ckptfs/_builder.py \
	src/python/ckptfs/_checkpoint.py \
	src/python/ckptfs/_core.pyi \
	src/python/ckptfs/_custom.py \
	src/python/ckptfs/_deferred.py \
	src/python/ckptfs/_diffusers.py \
	src/python/ckptfs/_division.py \
	src/python/ckptfs/_engine.py \
	src/python/ckptfs/_flatten.py \
	src/python/ckptfs/_group.py \
	src/python/ckptfs/_hooks.py \
	src/python/ckptfs/_keys.py \
	src/python/ckptfs/_load.py \
	src/python/ckptfs/_load_into.py \
	src/python/ckptfs/_marks.py \
	src/python/ckptfs/_modules.py \
	src/python/ckptfs/_overlap.py \
	src/python/ckptfs/_pack.py \
	src/python/ckptfs/_peers.py \
	src/python/ckptfs/_plain.py \
	src/python/ckptfs/_plugins.py \
	src/python/ckptfs/_pretrained.py \
	src/python/ckptfs/_queue.py \
	src/python/ckptfs/_ranks.py \
	src/python/ckptfs/_replay.py \
	src/python/ckptfs/_report.py \
	src/python/ckptfs/_save.py \
	src/python/ckptfs/_saved_pretrained.py \
	src/python/ckptfs/_saver.py \
	src/python/ckptfs/_sglang.py \
	src/python/ckptfs/_shards.py \
	src/python/ckptfs/_shares.py \
	src/python/ckptfs/_source.py \
	src/python/ckptfs/_spool.py \
	src/python/ckptfs/_stager.py \
	src/python/ckptfs/_steady.py \
	src/python/ckptfs/_steps.py \
	src/python/ckptfs/_stored.py \
	src/python/ckptfs/_stream.py \
	src/python/ckptfs/_transformers.py \
	src/python/ckptfs/_unheard.py \
	src/python/ckptfs/_values.py \
	src/python/ckptfs/_vllm.py \
	src/python/ckptfs/_watch.py \
	src/python/ckptfs/_weights.py \
	src/python/ckptfs/_writes.py \
	src/python/ckptfs/_writing.py \
	src/python/ckptfs/_zero.py \
	src/python/ckptfs/dcp.py \
	src/python/ckptfs/deferred.py \
	src/python/ckptfs/py.typed

EXTRA_DIST += $(python_modules) pyproject.toml setup.py MANIFEST.in tests/python tests/engines \
	examples/fused_load.py examples/resume.py

# Leaves the package in the build folder, for PYTHONPATH=BUILD/python. pip installs it (setup.py).
if HAVE_PYTHON
noinst_LTLIBRARIES += src/python/_core.la
src_python__core_la_SOURCES = \
	src/python/core/checkpoint.c \
	src/python/core/core.h \
	src/python/core/dense.c \
	src/python/core/exit.c \
	src/python/core/keys.c \
	src/python/core/load.c \
	src/python/core/mapping.c \
	src/python/core/mode.c \
	src/python/core/module.c \
	src/python/core/regions.c \
	src/python/core/saving.c \
	src/python/core/steps.c \
	src/python/core/views.c \
	src/python/core/write.c
src_python__core_la_CPPFLAGS = $(AM_CPPFLAGS) $(PYTHON_CFLAGS:-I%=-isystem %)
src_python__core_la_LIBADD = libcore.la
src_python__core_la_LDFLAGS = -module -avoid-version -shared -rpath $(libdir) \
	-export-symbols-regex PyInit__core

all-local: python/ckptfs/_core.abi3.so
python/ckptfs/_core.abi3.so: src/python/_core.la $(python_modules)
	$(AM_V_GEN)rm -rf python && $(MKDIR_P) python/ckptfs && \
	install -m 644 $(python_modules:%=$(srcdir)/%) python/ckptfs && \
	cp src/python/.libs/_core.so $@
CLEANFILES += python/ckptfs/*.* python/ckptfs/__pycache__/*
endif
