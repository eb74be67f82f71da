/* Takes an input down the road that a user's checkpoint takes. Only a crash or a hang is a finding.
 */
#include "fuzz.h"

#include <fcntl.h>
#include <stdio.h>

#include "engine/transfer.h"
#include "format/audit.h"
#include "format/format.h"

#define MARKER "\n==> "
#define MAX_FILES 16
#define MAX_BYTES_READ (4 * MIB)

static char *folder;
static struct engine *engine;

static void remove_folder(void)
{
	rmdir(folder);
}

static void start(void)
{
	static const struct engine_settings settings = { .io = IO_BUFFERED, .threads = 1 };

	folder = path_join(getenv("TMPDIR") ?: "/tmp", "ckptfs-fuzz-XXXXXX");
	if (!folder || !mkdtemp(folder) || engine_new(&settings, 0, &engine, NULL))
		abort();
	atexit(remove_folder);
}

/* A zip's CRCs of 0 go unchecked, which lets changes to its members through. */
static void clear_crcs(uint8_t *data, size_t size)
{
	for (uint8_t *at = data; (at = memmem(at, size - (size_t)(at - data), "PK\1\2", 4)); at++)
		if (at + 20 <= data + size)
			memset(at + 16, 0, 4);
}

static void write_file(const char *name, const uint8_t *data, size_t size)
{
	AUTO_FREE char *path = path_join(folder, name);
	AUTO_FREE uint8_t *copy = memcpy(malloc(size + 1), data, size);
	AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);

	if (size % 2)
		clear_crcs(copy, size);
	if (fd >= 0 && write(fd, copy, size) != (ssize_t)size)
		abort();
}

static void remove_files(void)
{
	CLEANUP(listing_free) struct listing listing = { 0 };

	listing_read(&listing, folder, NULL);
	for (size_t i = 0; i < listing.names.count; i++) {
		AUTO_FREE char *path = path_join(folder, listing.names.items[i]);

		unlink(path);
	}
}

/* NULL if it cannot be read, or would take more than the bytes that are left. */
static void *read_tensor(const struct catalog *catalog, const struct tensor *tensor, uint64_t *left)
{
	uint64_t size = tensor_bytes(tensor);
	AUTO_FREE void *bytes = size <= *left ? malloc(size + 1) : NULL;
	struct request request = { .tensor = tensor, .address = (uintptr_t)bytes };
	struct transfer transfer = { engine, catalog, &request, 1, .width = 1 };
	struct ckptfs_error err;

	if (!bytes)
		return NULL;
	*left -= size;
	return transfer_run(&transfer, &err) ? NULL : TAKE(bytes);
}

static void read_blob(const struct catalog *catalog, const struct bytes *blob, uint64_t *left)
{
	AUTO_FREE void *bytes = blob->stored ? read_tensor(catalog, blob->stored, left) : NULL;
	struct source source = source_of_memory("blob", bytes, blob->size);
	CLEANUP(buf_free) struct buf text = { 0 };
	struct ckptfs_error err;

	if (bytes)
		format_render_blob(&source, &text, &err);
}

static void require_message(struct audit *audit, const struct ckptfs_error *fault)
{
	(void)audit;
	if (!fault->message[0])
		abort();
}

static void exercise(const char *path)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	struct ckptfs_error err = { 0 };
	uint64_t left = MAX_BYTES_READ;

	if (format_open(path, NULL, NULL, &catalog, &err)) {
		require_message(NULL, &err);
		return;
	}
	for (size_t i = 0; i < catalog->tensors.count; i++)
		free(read_tensor(catalog, catalog->tensors.items[i], &left));
	for (size_t i = 0; i < catalog->values.count; i++)
		read_blob(catalog, &catalog->values.items[i]->blob, &left);
	audit_run(
		&(struct audit){ catalog, engine->workers, .width = 1, .damaged = require_message },
		&err);
}

void fuzz_file(const char *name, const uint8_t *data, size_t size)
{
	AUTO_FREE char *path = NULL;

	if (!folder)
		start();
	path = path_join(folder, name);
	write_file(name, data, size);
	exercise(path);
	remove_files();
}

void fuzz_files(const char *opened, const uint8_t *data, size_t size)
{
	AUTO_FREE char *path = NULL;
	const uint8_t *end = data + size, *at = memmem(data, size, MARKER, strlen(MARKER));

	if (!folder)
		start();
	for (int i = 0; at && i < MAX_FILES; i++) {
		const uint8_t *line = at + strlen(MARKER),
			      *body = memchr(line, '\n', (size_t)(end - line));
		char name[64];

		if (!body)
			break;
		body++;
		snprintf(name, sizeof(name), "%.*s", (int)(body - 1 - line), line);
		at = memmem(body, (size_t)(end - body), MARKER, strlen(MARKER));
		if (!strchr(name, '/') && !format_is_temporary(name))
			write_file(name, body, (size_t)((at ?: end) - body));
	}
	path = opened ? path_join(folder, opened) : NULL;
	exercise(path ?: folder);
	remove_files();
}

void fuzz_folder(const uint8_t *data, size_t size)
{
	fuzz_files(NULL, data, size);
}
