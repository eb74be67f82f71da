/* The pack as a row of the format table: a single file, or a folder with a commit file. */
#include "format/pack/pack.h"

#include "format/audit.h"
#include "format/folder.h"
#include "format/pack/delta.h"
#include "format/pack/entries.h"

static const struct store_codec *codec_for(const struct pack_header *header)
{
	if (header->features & PACK_FEATURE_DELTA)
		return &pack_codec_delta;
	if (header->index_offset >= header->data_size)
		return &pack_codec_plain;
	return header->version == 1 ? &pack_codec_planes : &pack_codec_compressed;
}

static int open_pack(struct catalog *catalog, const char *path, enum file_role role,
		     struct pack **out, struct ckptfs_error *err)
{
	struct pack *pack = packs_add(catalog);
	struct catalog_file *file;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source;
	struct packs *packs;

	if (!pack)
		return error_no_memory(err);
	TRY(catalog_add_file(catalog, path, role, &file, &io, err));
	source = source_of_file(&file->file, &io);
	TRY(pack_read_index(&source, PACK_MAGIC, &pack->header, &pack->index, err));
	store_init(&pack->store, &file->file, codec_for(&pack->header), 0, pack->header.data_size);
	pack->store.state = pack;
	packs = catalog->state;
	pack->frames_before = packs->frame_count;
	packs->frame_count += pack_frame_count(&pack->header);
	*out = pack;
	return delta_note_base(pack, &source, err);
}

/* The index and the trailer. */
static struct span end_of_pack(const uint8_t *head, size_t len, uint64_t file_size)
{
	struct pack_header header = { 0 };
	uint64_t length;

	memcpy(&header, head, MIN(len, sizeof(header)));
	length = MIN(header.index_size + sizeof(header), file_size);
	return (struct span){ file_size - length, length, NULL };
}

void pack_expect_parts(const struct catalog *catalog, uint64_t save_id, size_t parts)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };

	for (uint32_t part = 0; part < parts; part++)
		string_list_add(&names, pack_part_name(save_id, part).text);
	path_expect(catalog->path, &names, end_of_pack);
}

int pack_add_part(struct catalog *catalog, uint64_t save_id, uint32_t part, uint64_t *checksum,
		  struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(catalog->path, pack_part_name(save_id, part).text);
	struct pack *pack;
	int rc;

	if (!path)
		return error_no_memory(err);
	rc = open_pack(catalog, path, FILE_DATA, &pack, err);
	if (rc == -ENOENT)
		return error_set(err, EBADMSG, "%s: this part of the save is missing", path);
	TRY(rc);
	if (!(pack->header.features & PACK_FEATURE_PART) || pack->header.save_id != save_id ||
	    pack->header.part != part)
		return error_set(err, EBADMSG, "%s: it is not the part that its name says", path);
	*checksum = pack->header.checksum;
	return pack_add_entries(catalog, pack, err);
}

int pack_read_commit(struct catalog *catalog, uint64_t *save_id, uint64_t **checksums,
		     size_t *parts, struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(catalog->path, PACK_COMMIT_NAME);
	struct catalog_file *file;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source;

	if (!path)
		return error_no_memory(err);
	TRY(catalog_add_file(catalog, path, FILE_METADATA, &file, &io, err));
	source = source_of_file(&file->file, &io);
	return pack_parse_commit(&source, save_id, checksums, parts, err);
}

static int scan_folder(struct catalog *catalog, struct ckptfs_error *err)
{
	AUTO_FREE uint64_t *checksums = NULL;
	uint64_t save_id, checksum;
	size_t parts;

	TRY(pack_read_commit(catalog, &save_id, &checksums, &parts, err));
	pack_expect_parts(catalog, save_id, parts);
	for (uint32_t part = 0; part < parts; part++) {
		int rc = pack_add_part(catalog, save_id, part, &checksum, err);

		/* A later save that commits meanwhile deletes the parts. That is no damage. */
		if (rc < 0)
			TRY(catalog_check(catalog, err));
		TRY(rc);
		if (checksum != checksums[part])
			return error_set(err, EBADMSG,
					 "%s/%s: it is not the part that was committed",
					 catalog->path, pack_part_name(save_id, part).text);
	}
	packs_of(catalog)->id = pack_checksum(checksums, parts * sizeof(*checksums), 0);
	return 0;
}

static int scan(struct catalog *catalog, const struct string_list *members,
		struct ckptfs_error *err)
{
	struct pack *pack;

	if (members)
		return scan_folder(catalog, err);
	TRY(open_pack(catalog, catalog->path, FILE_METADATA, &pack, err));
	pack->packs->id = pack->header.checksum;
	return pack_add_entries(catalog, pack, err);
}

/* Marks the frames that hold some chunk, value or asset. `used` has a flag per frame of a save. */
static void mark_used(const struct tensor *tensor, bool *used)
{
	for (size_t i = 0; i < tensor->chunks.count; i++) {
		const struct item *item = &tensor->chunks.items[i].item;
		const struct pack *pack = item->store->state;

		for (uint64_t at = round_down(item->offset, PACK_FRAME_SIZE);
		     pack && at < item->offset + item->length; at += PACK_FRAME_SIZE)
			used[pack->frames_before + at / PACK_FRAME_SIZE] = true;
	}
}

static int check_unused(const struct pack *pack, const bool *used, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io io = { 0 };

	for (uint64_t number = 0; number < pack_frame_count(&pack->header); number++)
		if (!used[pack->frames_before + number])
			TRY(pack_check_frame(pack, &io, number, err));
	return 0;
}

/* Reading the tensors checks every frame but those of replicas that another part supplies. */
static int verify(struct audit *audit, struct ckptfs_error *err)
{
	const struct catalog *catalog = audit->catalog;
	const struct packs *packs = catalog->state;
	AUTO_FREE bool *used = calloc(packs->frame_count + 1, sizeof(*used));

	if (!used)
		return error_no_memory(err);
	for (size_t i = 0; i < catalog->owned.count; i++)
		mark_used(catalog->owned.items[i], used);
	for (size_t i = 0; i < packs->all.count; i++)
		TRY(audit_report(audit, check_unused(packs->all.items[i], used, err), err));
	return 0;
}

/* One wrong byte in the signature or the flags makes a damaged pack, not some other file. */
static bool probe_file(const uint8_t *head, size_t head_len, uint64_t file_size)
{
	struct pack_header header = { 0 };
	int wrong = 0;

	(void)file_size;
	memcpy(&header, head, MIN(head_len, sizeof(header)));
	for (size_t i = 0; i < sizeof(header.magic); i++)
		wrong += header.magic[i] != PACK_MAGIC[i];
	return wrong <= 1 &&
	       !(header.features & PACK_FEATURE_PART && pack_header_is_intact(&header));
}

static int probe_folder(const struct listing *folder, struct string_list *members,
			struct ckptfs_error *err)
{
	for (size_t i = 0; i < folder->names.count; i++)
		if (!strcmp(folder->names.items[i], PACK_COMMIT_NAME))
			return string_list_add(members, PACK_COMMIT_NAME) ? error_no_memory(err) :
									    1;
	return 0;
}

const struct format format_pack = {
	.name = "pack",
	.probe_file = probe_file,
	.probe_folder = probe_folder,
	.suffixes = { ".pack" },
	.scan = scan,
	.open_bases = delta_open_chain,
	.verify = verify,
	.holds_assets = true,
};
