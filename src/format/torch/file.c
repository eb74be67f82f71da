#include "format/torch/file.h"

#include <endian.h>
#include <stdio.h>

#include "format/foreign.h"

#define ZIP_TAIL (32 * KIB)

/* A legacy file's first pickle is this number. */
static const char legacy_magic[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

struct legacy_storage {
	struct torch_storage storage;
	uint64_t offset; /* of its element count, which its bytes follow; 0 if it is not listed */
};

static bool is_legacy(const uint8_t *head, size_t len)
{
	/* PROTO and perhaps FRAME come first. */
	return len && head[0] == 0x80 &&
	       memmem(head, MIN(len, 24), legacy_magic, sizeof(legacy_magic) - 1);
}

bool torch_file_probe(const uint8_t *head, size_t head_len, uint64_t file_size)
{
	(void)file_size;
	return zip_begins_with(head, head_len, "data.pkl") || is_legacy(head, head_len);
}

struct span torch_file_directory_range(const uint8_t *head, size_t len, uint64_t file_size)
{
	uint64_t tail = len >= 2 && !memcmp(head, "PK", 2) ? MIN(file_size, ZIP_TAIL) : 0;

	return (struct span){ file_size - tail, tail, NULL };
}

/* Replaces `pickle` with the one at `*at`, and moves past that. */
static int next_pickle(const struct source *source, struct pickle *pickle, uint64_t *at,
		       struct ckptfs_error *err)
{
	pickle_free(pickle);
	TRY(pickle_read(pickle, source, *at, MIN(source->size - *at, MAX_PICKLE_SIZE), err));
	*at += pickle->size;
	return 0;
}

/* Only the persistent ids tell how large each storage's elements are. */
static int gather_storages(struct torch_file *file, struct ckptfs_error *err)
{
	const struct pickle *pickle = &file->pickle;

	file->storages = calloc(pickle->persistent_ids.count + 1, sizeof(*file->storages));
	if (!file->storages)
		return error_no_memory(err);
	for (size_t i = 0; i < pickle->persistent_ids.count; i++) {
		struct torch_storage *storage = &file->storages[i].storage;
		pickle_ref id = pickle->persistent_ids.items[i];

		if (pickle_string_is(pickle, pickle_item(pickle, id, 0), "module"))
			continue;
		TRY(error_prefix(err, torch_storage_decode(pickle, id, storage, err), "%s",
				 file->source->name));
		if (table_put(&file->storage_keys, storage->key, strlen(storage->key),
			      &file->storages[i]) == -ENOMEM)
			return error_no_memory(err);
	}
	return 0;
}

static int read_legacy(struct torch_file *file, struct ckptfs_error *err)
{
	CLEANUP(pickle_free) struct pickle keys = { 0 };
	const struct source *source = file->source;
	uint64_t at = 0;

	/* The magic number, a version, the writer's system, and then the object. */
	for (int i = 0; i < 4; i++)
		TRY(next_pickle(source, &file->pickle, &at, err));
	TRY(next_pickle(source, &keys, &at, err));
	TRY(gather_storages(file, err));
	for (size_t i = 0; i < pickle_items(&keys, keys.root).count; i++) {
		const char *key = pickle_string(&keys, pickle_item(&keys, keys.root, i));
		struct legacy_storage *found =
			key ? table_get(&file->storage_keys, key, strlen(key)) : NULL;

		if (!found || found->offset)
			return error_set(err, EBADMSG, "%s: its list of storages is damaged",
					 source->name);
		if (sizeof(uint64_t) + found->storage.size > source->size - at)
			return error_set(err, EBADMSG, "%s: truncated: it ends inside storage '%s'",
					 source->name, key);
		found->offset = at;
		at += sizeof(uint64_t) + found->storage.size;
	}
	return 0;
}

static int read_byte_order(struct torch_file *file, struct ckptfs_error *err)
{
	struct zip_member *member = zip_find(&file->zip, "byteorder");
	char text[8] = "";

	if (!member)
		return 0;
	TRY(zip_locate(&file->zip, member, err));
	TRY(source_read(file->source, text, MIN(member->size, sizeof(text) - 1), member->data,
			err));
	file->is_big_endian = !strcmp(text, "big");
	if (!file->is_big_endian && strcmp(text, "little") != 0)
		return error_set(err, EBADMSG, "%s: unknown byte order '%s'", file->source->name,
				 text);
	return 0;
}

static int read_members(struct torch_file *file, struct ckptfs_error *err)
{
	struct zip_member *member = zip_find(&file->zip, "data.pkl");

	if (zip_find(&file->zip, "constants.pkl"))
		return error_set(err, ENOTSUP, "%s: TorchScript archives are not supported",
				 file->source->name);
	if (!member)
		return error_set(err, EBADMSG, "%s: a zip without data.pkl, not a torch.save file",
				 file->source->name);
	TRY(zip_locate(&file->zip, member, err));
	TRY(pickle_read(&file->pickle, file->source, member->data, member->size, err));
	/* A flipped bit here could change a dtype or a stride unnoticed. */
	TRY(zip_verify(&file->zip, member, NULL, 0, err));
	return read_byte_order(file, err);
}

int torch_file_read(struct torch_file *file, const struct source *source, struct ckptfs_error *err)
{
	uint8_t head[24];
	size_t len = MIN(sizeof(head), source->size);

	file->source = source;
	TRY(source_read(source, head, len, 0, err));
	file->is_legacy = is_legacy(head, len);
	if (file->is_legacy)
		return read_legacy(file, err);
	if (len < 4 || memcmp(head, "PK\3\4", 4) != 0)
		return refuse_content(source, "what torch.save writes", err);
	TRY(zip_read(&file->zip, source, err));
	return read_members(file, err);
}

int torch_file_read_front(struct torch_file *file, const struct source *front,
			  struct ckptfs_error *err)
{
	file->source = front;
	TRY(zip_read_front(&file->zip, front, "data/0", err));
	return read_members(file, err);
}

void torch_file_free(struct torch_file *file)
{
	pickle_free(&file->pickle);
	zip_free(&file->zip);
	free(file->storages);
	table_free(&file->storage_keys);
}

/* All of a member's local header, with its name. */
#define LOCAL_HEADER_ROOM 256

void torch_file_prefetch(const struct torch_file *file)
{
	size_t count = file->is_legacy ? file->pickle.persistent_ids.count : file->zip.count;
	AUTO_FREE struct file_range *ranges = calloc(count + 1, sizeof(*ranges));
	struct io *io = file->source->io;

	for (size_t i = 0; ranges && i < count; i++)
		ranges[i] = (struct file_range){ io->file,
						 file->is_legacy ? file->storages[i].offset :
								   file->zip.members[i].header,
						 LOCAL_HEADER_ROOM };
	if (ranges)
		file_expect(io, ranges, count);
}

static int no_storage(const struct torch_file *file, const char *key, struct ckptfs_error *err)
{
	return error_set(err, EBADMSG, "%s: storage '%s' is missing or has the wrong size",
			 file->source->name, key);
}

static int locate_legacy(const struct torch_file *file, const struct torch_storage *storage,
			 struct torch_extent *extent, struct ckptfs_error *err)
{
	const struct legacy_storage *found =
		table_get(&file->storage_keys, storage->key, strlen(storage->key));
	uint64_t count;

	if (!found || !found->offset || storage->size > found->storage.size)
		return no_storage(file, storage->key, err);
	TRY(source_read(file->source, &count, sizeof(count), found->offset, err));
	if (le64toh(count) != found->storage.size / dtypes[found->storage.dtype].cell_size)
		return no_storage(file, storage->key, err);
	*extent = (struct torch_extent){ .offset = found->offset + sizeof(count) };
	return 0;
}

static int locate_member(const struct torch_file *file, const struct torch_storage *storage,
			 struct torch_extent *extent, struct ckptfs_error *err)
{
	char name[128];
	struct zip_member *member;

	snprintf(name, sizeof(name), "data/%s", storage->key);
	member = zip_find(&file->zip, name);
	if (!member)
		return no_storage(file, storage->key, err);
	TRY(zip_locate(&file->zip, member, err));
	*extent = (struct torch_extent){ .offset = member->data, .crc = member->crc };
	return storage->size > member->size ? no_storage(file, storage->key, err) : 0;
}

int torch_file_locate(const struct torch_file *file, const struct torch_tensor *tensor,
		      struct torch_extent *extent, struct ckptfs_error *err)
{
	uint64_t skipped = MIN((uint64_t)tensor->offset, tensor->storage.size);

	TRY((file->is_legacy ? locate_legacy : locate_member)(file, &tensor->storage, extent, err));
	extent->offset += skipped;
	extent->room = tensor->storage.size - skipped;
	extent->fixups = tensor->fixups | (file->is_big_endian ? FIXUP_BIG_ENDIAN : 0);
	return 0;
}
