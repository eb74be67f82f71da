EXTRA_DIST += scripts/lint .clang-format .clang-tidy ruff.toml pytest.ini
