/* A folder of packs: each rank writes a part, and the commit file, renamed last, picks the save. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>

#include "format/format.h"
#include "format/pack/pack.h"
#include "write/writer.h"

DEFINE_CLEANUP(DIR, closedir)

struct folder {
	DIR *listing;
	int fd; /* the listing's; holds the lock */
	struct catalog *catalog;
};

static void folder_close(struct folder *folder)
{
	/* Closing would not unlock it if another thread has forked meanwhile. */
	if (folder->listing)
		flock(folder->fd, LOCK_UN);
	closedirp(&folder->listing);
	catalog_free(folder->catalog);
}

/* The lock keeps one process from deleting the parts that another is committing. */
static int folder_open(struct folder *folder, const char *path, int lock, struct ckptfs_error *err)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	AUTO_FREE char *absolute = realpath(path, NULL);

	TRY(catalog_new(absolute ? absolute : path, NULL, &folder->catalog, err));
	folder->listing = opendir(folder->catalog->path);
	if (!folder->listing)
		return error_set(err, errno, "%s: %m", path);
	folder->fd = dirfd(folder->listing);
	(void)TEMP_FAILURE_RETRY(flock(folder->fd, lock));
	if (!format_survey(path, &survey, NULL) && survey.format &&
	    !strcmp(survey.format->name, "dcp"))
		return error_set(err, EEXIST,
				 "%s: holds a DCP checkpoint, which readers would take instead",
				 path);
	return 0;
}

/* The name of the folder's next part, or NULL. */
static const char *next_part(const struct folder *folder, uint64_t *save_id, uint32_t *part)
{
	for (const struct dirent *entry; (entry = readdir(folder->listing));)
		if (pack_parse_part_name(entry->d_name, save_id, part))
			return entry->d_name;
	return NULL;
}

/*
 * Deletes this rank's parts of saves that were never committed, except the newest: on a network
 * filesystem, its commit file may just not be visible here yet. `committed` may be NULL.
 */
static void drop_abandoned(const struct folder *folder, uint32_t rank, const uint64_t *committed)
{
	uint64_t save_id, newest_id = 0;
	int64_t newest = -1;
	struct stat status;
	const char *name;
	uint32_t part;

	while ((name = next_part(folder, &save_id, &part))) {
		uint64_t older_id = save_id;
		bool first = newest < 0;

		if (part != rank || (committed && save_id == *committed) ||
		    fstatat(folder->fd, name, &status, 0))
			continue;
		if (file_id_of(&status).ctime_ns > newest) {
			older_id = newest_id;
			newest_id = save_id;
			newest = file_id_of(&status).ctime_ns;
		}
		if (!first)
			unlinkat(folder->fd, pack_part_name(older_id, rank).text, 0);
	}
}

int ckptfs_writer_new_part(const char *folder, uint64_t save_id, uint32_t part, unsigned flags,
			   const struct ckptfs_options *options, struct ckptfs_writer **out,
			   struct ckptfs_error *err)
{
	CLEANUP(folder_close) struct folder opened = { 0 };
	CLEANUP(buf_free) struct buf path = { 0 };
	AUTO_FREE uint64_t *checksums = NULL;
	uint64_t committed;
	size_t parts;
	int rc;

	if (part >= PACK_MAX_PARTS)
		return error_set(err, EINVAL, "%s: a save has at most %u parts", folder,
				 PACK_MAX_PARTS);
	if (mkdir(folder, 0777) && errno != EEXIST)
		return error_set(err, errno, "%s: %m", folder);
	TRY(folder_open(&opened, folder, LOCK_SH, err));
	rc = pack_read_commit(opened.catalog, &committed, &checksums, &parts, NULL);
	if (rc == 0 && committed == save_id)
		return error_set(err, EEXIST, "%s: save %016" PRIx64 " is already committed",
				 folder, save_id);
	if (rc == 0 || rc == -ENOENT)
		drop_abandoned(&opened, part, rc == 0 ? &committed : NULL);
	buf_printf(&path, "%s/%s", folder, pack_part_name(save_id, part).text);
	TRY(buf_check(&path, err));
	TRY(ckptfs_writer_new(path.data, flags, options, out, err));
	(*out)->header = (struct pack_header){ .features = PACK_FEATURE_PART,
					       .save_id = save_id,
					       .part = part };
	return 0;
}

static int write_commit(const struct folder *folder, uint64_t save_id, const uint64_t *checksums,
			uint32_t parts, struct ckptfs_error *err)
{
	struct pack_header header = { .save_id = save_id,
				      .part = parts,
				      .index_offset = sizeof(header) };
	CLEANUP(output_close) struct output out = { 0 };
	CLEANUP(buf_free) struct buf path = { 0 };

	pack_header_seal(&header, PACK_COMMIT_MAGIC, checksums, parts * sizeof(*checksums));
	buf_printf(&path, "%s/" PACK_COMMIT_NAME, folder->catalog->path);
	TRY(buf_check(&path, err));
	TRY(output_open(&out, path.data, false, err));
	TRY(output_write(&out, &header, sizeof(header), 0, err));
	TRY(output_write(&out, checksums, header.index_size, header.index_offset, err));
	return output_publish(&out, header.index_offset + header.index_size, err);
}

/* The folder itself may be new. Its parent need not be ours to read, so this is best effort. */
static void sync_parent(const struct folder *folder)
{
	AUTO_CLOSE int fd = openat(folder->fd, "..", O_RDONLY | O_CLOEXEC);

	fsync(fd);
}

int ckptfs_commit(const char *folder, uint64_t save_id, uint32_t parts, struct ckptfs_error *err)
{
	CLEANUP(folder_close) struct folder opened = { 0 };
	AUTO_FREE uint64_t *checksums = NULL;
	uint64_t other_id;
	const char *name;
	uint32_t part;

	if (!parts || parts > PACK_MAX_PARTS)
		return error_set(err, EINVAL, "%s: a save has from 1 to %u parts", folder,
				 PACK_MAX_PARTS);
	checksums = calloc(parts, sizeof(*checksums));
	if (!checksums)
		return error_no_memory(err);
	TRY(folder_open(&opened, folder, LOCK_EX, err));
	for (part = 0; part < parts; part++)
		TRY(pack_add_part(opened.catalog, save_id, part, &checksums[part], err));
	TRY(writer_check_tensors(opened.catalog, true, true, err));
	sync_parent(&opened);
	TRY(write_commit(&opened, save_id, checksums, parts, err));
	while ((name = next_part(&opened, &other_id, &part)))
		if (other_id != save_id)
			unlinkat(opened.fd, name, 0);
	return 0;
}
