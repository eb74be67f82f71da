/* A checkpoint's directory in a ckptfs mount, seen from a client. mount.h has the layout. */
#include "format/mount.h"

#include <fcntl.h>

#include "format/entries.h"
#include "format/reader.h"
#include "store/local.h"

struct origins {
	const char **items;
	size_t count, capacity;
};

static void origins_free(struct origins *origins)
{
	free(origins->items);
}

/* A string, as a copy that lives as long as the catalog. */
static int take_copy(struct entry_reader *reader, const char **out)
{
	size_t len;

	TRY(entries_take_string(reader, out, &len));
	*out = arena_copy(&reader->catalog->arena, *out, len);
	return *out ? 0 : error_no_memory(reader->err);
}

static int take_origin(struct entry_reader *reader, const struct tensor *tensor,
		       struct chunk *chunk)
{
	struct origins *origins = reader->arg;
	size_t number;

	(void)tensor;
	TRY(entries_take_count(reader, &number));
	if (number > origins->count || !chunk)
		return entries_malformed(reader, "has an impossible chunk");
	if (number == origins->count)
		TRY(ARRAY_PUSH(origins) ? take_copy(reader, &origins->items[number]) :
					  error_no_memory(reader->err));
	chunk->origin = origins->items[number];
	return 0;
}

/* `front` is all of the file before its body. */
static int take_index(struct catalog *catalog, const struct store *store, const char *front,
		      uint64_t body, struct ckptfs_error *err)
{
	CLEANUP(origins_free) struct origins origins = { 0 };
	CLEANUP(entry_reader_free)
	struct entry_reader reader = { .catalog = catalog,
				       .store = store,
				       .base = body,
				       .at = front + sizeof(struct mount_header),
				       .end = front + body,
				       .is_compact = true,
				       .add_tensor = catalog_add_tensor,
				       .after_chunk = take_origin,
				       .arg = &origins,
				       .err = err };
	struct entry_order order;
	const char *nestings;
	size_t len;

	TRY(take_copy(&reader, &catalog->format));
	TRY(entries_take(&reader));
	TRY(entries_take_string(&reader, &nestings, &len));
	order = entries_order(&reader);
	return nestings_take(catalog, catalog->path, nestings, len, &order, err);
}

static int read_index(struct catalog *catalog, struct catalog_file *data, struct io *io,
		      struct ckptfs_error *err)
{
	struct source source = source_of_file(&data->file, io);
	AUTO_FREE char *bytes = NULL;
	uint8_t first[IO_ALIGN]; /* all of a small index, in one request */
	struct mount_header header;

	TRY(source_read(&source, first, sizeof(first), 0, err));
	memcpy(&header, first, sizeof(header));
	if (header.version != MOUNT_DATA_VERSION || header.body < sizeof(first) ||
	    header.body > source.size)
		return error_set(
			err, ENOTSUP,
			"%s: mounted by a release of ckptfs that differs from this one, %s; upgrade the "
			"older one, or open its safetensors/ folder",
			catalog->path, ckptfs_version());
	bytes = malloc(header.body);
	if (!bytes)
		return error_no_memory(err);
	memcpy(bytes, first, sizeof(first));
	TRY(source_read(&source, bytes + sizeof(first), header.body - sizeof(first), sizeof(first),
			err));
	catalog->mount_generation = header.generation;
	if (header.is_far)
		data->file.backend = &backend_far_mount;
	return take_index(catalog, &data->store, bytes, header.body, err);
}

/* Replaces a failure with the daemon's own account of it, if there is one. */
static int explain(const struct catalog *catalog, int rc, struct ckptfs_error *err)
{
	AUTO_CLOSE int folder = open(catalog->path, O_PATH | O_CLOEXEC);
	AUTO_CLOSE int fd = openat(folder, "ERROR", O_RDONLY | O_CLOEXEC);
	char text[sizeof(err->message)];
	ssize_t len = read(fd, text, sizeof(text));

	if (len <= 0)
		return rc;
	return error_set(err, EBADMSG, "%.*s", (int)len - (text[len - 1] == '\n'), text);
}

static int mount_scan(struct catalog *catalog, const struct string_list *members,
		      struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf path = { 0 };
	CLEANUP(io_free) struct io io = { 0 };
	struct catalog_file *data;
	int rc;

	(void)members;
	buf_printf(&path, "%s/" MOUNT_DATA_NAME, catalog->path);
	TRY(buf_check(&path, err));
	rc = catalog_add_file(catalog, path.data, FILE_METADATA, &data, &io, err);
	if (rc < 0)
		return explain(catalog, rc, err);
	data->file.backend = &backend_mount;
	return read_index(catalog, data, &io, err);
}

static int mount_probe(const struct listing *folder, struct string_list *members,
		       struct ckptfs_error *err)
{
	struct ckptfs_ioc_version version = { 0 };
	int is_ours = mount_identify_folder(folder->path, &version);

	if (is_ours < 0)
		return error_set(err, -is_ours, "%s: %s", folder->path, strerror(-is_ours));
	if (!is_ours || !(version.features & CKPTFS_IOC_IS_CHECKPOINT))
		return 0;
	/* The views are parts of this checkpoint, though safetensors/ looks like another. */
	static const char *const views[] = { "tensors", "chunks", "values",	"blobs",
					     "npy",	"stats",  "safetensors" };
	for (size_t i = 0; i < COUNT_OF(views); i++)
		if (string_list_add(members, views[i]))
			return error_no_memory(err);
	return 1;
}

const struct format format_mount = {
	.name = "mount",
	.probe_folder = mount_probe,
	.needs_no_names = true, /* a listing would make the daemon size each view */
	.scan = mount_scan,
	.holds_assets = true,
};
