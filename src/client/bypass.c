#include "client/bypass.h"

#include <stdio.h>

#include "format/format.h"
#include "format/pack/stored.h"
#include "store/backend.h"

#define STRETCH (256 * MIB) /* of a file, that one thread asks about at a time */

/* Unlike the generation, it leaves out the assets, which depend on the mount's options. */
static uint64_t stamp_of(const struct catalog *catalog)
{
	uint64_t stamp = 0;

	for (size_t i = 0; i < catalog->files.count; i++)
		if (catalog->files.items[i]->role != FILE_ASSET)
			stamp = pack_checksum(&catalog->files.items[i]->file.id,
					      sizeof(struct file_id), stamp);
	return stamp;
}

static bool is_shown_as_stored(const struct tensor *tensor)
{
	return !tensor->is_cut && tensor->dtype == tensor->stored &&
	       tensor->name_len == tensor->stored_name_len &&
	       !memcmp(tensor->name, tensor->stored_name, tensor->name_len);
}

static bool shows_all_as_stored(const struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->tensors.count; i++)
		if (!is_shown_as_stored(catalog->tensors.items[i]))
			return false;
	return !catalog->recipe;
}

struct inquiry {
	struct engine *engine;
	const struct catalog *catalog;
	ARRAY(struct file_range) stretches;
};

static int require_cached(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct inquiry *inquiry = arg;
	const struct file_range *range = &inquiry->stretches.items[index];
	struct io *io = engine_take_io(inquiry->engine, inquiry->catalog, NULL);
	bool is_cached = io && io_open(io, range->file, NULL) == 0 &&
			 io_is_cached(io, range->offset, range->length);

	if (io)
		engine_return_io(inquiry->engine, io);
	return is_cached ? 0 : error_set(err, EAGAIN, "not in the page cache");
}

static bool list_stretches(struct inquiry *inquiry)
{
	for (size_t i = 0; i < inquiry->catalog->files.count; i++) {
		const struct catalog_file *entry = inquiry->catalog->files.items[i];
		uint64_t size = entry->role == FILE_ASSET ? 0 : entry->file.id.size;

		for (uint64_t at = 0; at < size; at += STRETCH) {
			struct file_range *range = ARRAY_PUSH(&inquiry->stretches);

			if (!range)
				return false;
			*range = (struct file_range){ &entry->file, at,
						      round_up(MIN(size - at, STRETCH), IO_ALIGN) };
		}
	}
	return true;
}

/* An engine that is told to read around the page cache finds nothing in it. */
static bool is_in_page_cache(struct engine *engine, const struct catalog *catalog)
{
	struct inquiry inquiry = { .engine = engine, .catalog = catalog };
	bool is_cached = list_stretches(&inquiry) &&
			 workers_for(engine->workers, inquiry.stretches.count, engine->cpus,
				     require_cached, &inquiry, NULL, NULL) == 0;

	free(inquiry.stretches.items);
	return is_cached;
}

void bypass_offer(struct engine *engine, const struct catalog *catalog,
		  struct ckptfs_ioc_source *offer)
{
	*offer = (struct ckptfs_ioc_source){ .generation = catalog->generation };
	if (engine_has_gpu_at_hand(engine) || catalog_is_far(catalog) ||
	    strlen(catalog->path) >= sizeof(offer->path) ||
	    pool_status(engine->pool, catalog->generation).cached ||
	    !shows_all_as_stored(catalog) || !is_in_page_cache(engine, catalog))
		return;
	offer->stamp = stamp_of(catalog);
	snprintf(offer->path, sizeof(offer->path), "%s", catalog->path);
}

struct catalog *bypass_open(const struct ckptfs_ioc_source *offer)
{
	const struct ckptfs_options options = { .only_tensors = true };
	CLEANUP(catalog_freep) struct catalog *source = NULL;

	if (offer->path[0] != '/' || !memchr(offer->path, '\0', sizeof(offer->path)) ||
	    format_open(offer->path, &options, NULL, &source, NULL) < 0 ||
	    stamp_of(source) != offer->stamp)
		return NULL;
	return TAKE(source);
}
