completiondir = $(datadir)/bash-completion/completions
completion_DATA = scripts/completion/ckptfs

EXTRA_DIST += $(completion_DATA) scripts/demo scripts/install-minio scripts/lint scripts/lint-cuda.h scripts/setup.sh \
	scripts/test \
	.clang-format .clang-tidy ruff.toml pytest.ini tests/requirements.txt tests/install debian

dist-hook:
	find $(distdir) -name __pycache__ -prune -exec rm -rf {} +
