/* A checkpoint's directory in a ckptfs mount, seen from a client. mount.h has the layout. */
#include "format/mount.h"

#include <fcntl.h>

#include "catalog/nesting.h"
#include "format/reader.h"
#include "store/local.h"

/* After a read past the end, `damaged` is set and every number is 0. */
struct index {
	struct catalog *catalog;
	const struct store *store;
	uint64_t body;
	const uint8_t *at, *end;
	bool damaged;
	ARRAY(const char *) origins;
};

static uint64_t give_up(struct index *index)
{
	index->at = index->end;
	index->damaged = true;
	return 0;
}

static uint64_t take_number(struct index *index)
{
	uint64_t number = 0;

	for (unsigned shift = 0; shift < 64 && index->at < index->end; shift += 7) {
		uint8_t byte = *index->at++;

		number |= (uint64_t)(byte & 0x7f) << shift;
		if (byte < 0x80)
			return number;
	}
	return give_up(index);
}

static size_t take_at_most(struct index *index, size_t limit)
{
	uint64_t number = take_number(index);

	return number <= limit ? number : give_up(index);
}

/* Whatever a length counts takes at least a byte. */
static size_t take_length(struct index *index)
{
	size_t length = take_number(index);

	return length <= (size_t)(index->end - index->at) ? length : give_up(index);
}

static const char *take_string(struct index *index, size_t *len)
{
	*len = take_length(index);
	index->at += *len;
	return (const char *)index->at - *len;
}

/* A copy that lives as long as the catalog; NULL when out of memory. */
static const char *take_copy(struct index *index)
{
	size_t len;
	const char *text = take_string(index, &len);

	return arena_copy(&index->catalog->arena, text, len);
}

static const char *take_origin(struct index *index)
{
	size_t number = take_at_most(index, index->origins.count);

	if (number == index->origins.count) {
		const char **origin = ARRAY_PUSH(&index->origins);

		if (!origin)
			return NULL;
		*origin = take_copy(index);
	}
	return index->origins.items[number];
}

static int take_chunk(struct index *index, struct tensor *tensor, uint64_t *end,
		      struct ckptfs_error *err)
{
	int64_t start[CKPTFS_MAX_DIMS], size[CKPTFS_MAX_DIMS];
	struct item item = { .store = index->store };
	struct chunk *chunk;
	const char *origin;

	for (int d = 0; d < tensor->ndim; d++) {
		start[d] = (int64_t)take_at_most(index, (size_t)tensor->shape[d]);
		size[d] = (int64_t)take_at_most(index, (size_t)tensor->shape[d]);
	}
	origin = take_origin(index);
	if (!origin)
		return error_no_memory(err);
	item.length = dtype_bytes(tensor->stored, box_volume(tensor->ndim, size));
	item.offset = mount_chunk_offset(*end, item.length);
	*end = item.offset + item.length;
	TRY(catalog_add_chunk(index->catalog, tensor, start, size, &item, &chunk, err));
	if (!chunk)
		return 0;
	chunk->origin = origin;
	return chunk_place(tensor, chunk, item.store, item.offset, item.length, NULL, 0, err);
}

static int take_tensor(struct index *index, struct ckptfs_error *err)
{
	size_t len;
	const char *name = take_string(index, &len);
	enum ckptfs_dtype dtype = (enum ckptfs_dtype)take_at_most(index, DTYPE_COUNT);
	int ndim = (int)take_at_most(index, CKPTFS_MAX_DIMS);
	int64_t shape[CKPTFS_MAX_DIMS];
	struct tensor *tensor;
	uint64_t end;

	for (int d = 0; d < ndim; d++)
		shape[d] = (int64_t)take_number(index);
	TRY(catalog_add_tensor(index->catalog, index->catalog->path, name, len, dtype, ndim, shape,
			       &tensor, err));
	end = index->body + take_number(index);
	for (size_t left = take_length(index); left; left--)
		TRY(take_chunk(index, tensor, &end, err));
	return 0;
}

static int take_bytes(struct index *index, struct bytes *bytes, struct ckptfs_error *err)
{
	uint64_t size = take_number(index);

	if (!size)
		return 0;
	return catalog_store_bytes(index->catalog, index->store, index->body + take_number(index),
				   size - 1, bytes, err);
}

static int take_value(struct index *index, struct ckptfs_error *err)
{
	size_t len;
	const char *name = take_string(index, &len);
	struct value *value;

	TRY(catalog_add_value(index->catalog, index->catalog->path, name, len, &value, err));
	TRY(take_bytes(index, &value->text, err));
	return take_bytes(index, &value->blob, err);
}

static int take_asset(struct index *index, struct ckptfs_error *err)
{
	const char *name = take_copy(index);
	struct bytes bytes = { 0 };

	if (!name)
		return error_no_memory(err);
	TRY(take_bytes(index, &bytes, err));
	return catalog_add_asset(index->catalog, name, &bytes, err);
}

static int take_nestings(struct index *index, struct ckptfs_error *err)
{
	struct catalog *catalog = index->catalog;
	const struct entry_order order = { catalog->tensors.items, catalog->values.items,
					   catalog->tensors.count, catalog->values.count };
	size_t len;
	const char *data = take_string(index, &len);

	return nestings_take(catalog, catalog->path, data, len, &order, err);
}

static int take_all(struct index *index, struct ckptfs_error *err)
{
	index->catalog->format = take_copy(index);
	if (!index->catalog->format)
		return error_no_memory(err);
	for (size_t left = take_length(index); left; left--)
		TRY(take_tensor(index, err));
	for (size_t left = take_length(index); left; left--)
		TRY(take_value(index, err));
	for (size_t left = take_length(index); left; left--)
		TRY(take_asset(index, err));
	return take_nestings(index, err);
}

static int read_index(struct catalog *catalog, struct catalog_file *data, struct io *io,
		      struct ckptfs_error *err)
{
	struct source source = source_of_file(&data->file, io);
	struct index index = { .catalog = catalog, .store = &data->store };
	AUTO_FREE uint8_t *bytes = NULL;
	uint8_t first[IO_ALIGN]; /* all of a small index, in one request */
	struct mount_header header;
	int rc;

	TRY(source_read(&source, first, sizeof(first), 0, err));
	memcpy(&header, first, sizeof(header));
	if (header.version != MOUNT_DATA_VERSION || header.body < sizeof(first) ||
	    header.body > source.size)
		return error_set(
			err, ENOTSUP,
			"%s: mounted by a release of ckptfs that differs from this one, %s",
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
	index.body = header.body;
	index.at = bytes + sizeof(header);
	index.end = bytes + header.body;
	rc = take_all(&index, err);
	free(index.origins.items);
	return index.damaged ? error_set(err, EBADMSG, "%s: damaged index", source.name) : rc;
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
