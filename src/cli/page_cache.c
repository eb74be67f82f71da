#include "cli/page_cache.h"

#include "cli/bar.h"
#include "engine/warm.h"
#include "format/format.h"
#include "store/residency.h"

static int read_buffered(void *catalog, struct progress *progress, struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;

	TRY(engine_new(&(struct engine_settings){ .io = IO_BUFFERED }, 0, &engine, err));
	return warm_checkpoint(engine, catalog, KEEP_NOTHING, progress, NULL, err);
}

int page_cache_warm(const char *path, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;

	TRY(format_open(path, NULL, NULL, &catalog, err));
	/* Without a mount, nothing would keep the bytes of a remote file. */
	for (size_t i = 0; i < catalog->files.count; i++) {
		AUTO_CLOSE int fd = file_open(&catalog->files.items[i]->file, err);

		TRY(fd);
	}
	return cli_run_task("warming", read_buffered, catalog, err);
}

int page_cache_evict(const char *path, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;

	TRY(format_open(path, NULL, NULL, &catalog, err));
	for (size_t i = 0; i < catalog->files.count; i++)
		TRY(file_evict(&catalog->files.items[i]->file, err));
	return 0;
}

static uint64_t resident_bytes(int fd, uint64_t size)
{
	CLEANUP(residency_close) struct residency residency;
	uint64_t missing = 0;

	residency_open(&residency, fd, size);
	for (uint64_t base = 0; base < size; base += SLOT_SIZE) {
		struct pages pages = { 0 };

		pages_add(&pages, 0, MIN(size - base, SLOT_SIZE));
		residency_remove(&residency, base, &pages);
		missing += pages_bytes(&pages);
	}
	return residency.hidden ? RESIDENCY_UNKNOWN : size - MIN(missing, size);
}

int page_cache_measure(const char *path, uint64_t *cached, uint64_t *size, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;

	*cached = *size = 0;
	TRY(format_open(path, NULL, NULL, &catalog, err));
	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct file *file = &catalog->files.items[i]->file;
		AUTO_CLOSE int fd = file_open(file, err);

		TRY(fd);
		*size += file->id.size;
		if (__builtin_add_overflow(*cached, resident_bytes(fd, file->id.size), cached))
			*cached = RESIDENCY_UNKNOWN;
	}
	return 0;
}
