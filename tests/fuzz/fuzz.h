#pragma once

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Opens the input as a file of that name, and reads and verifies all that it holds. */
void fuzz_file(const char *name, const uint8_t *data, size_t size);
/* The same for a folder, whose files each begin with a line "==> NAME" in the input. */
void fuzz_folder(const uint8_t *data, size_t size);
/* The same, but it opens one of the files. */
void fuzz_files(const char *opened, const uint8_t *data, size_t size);
