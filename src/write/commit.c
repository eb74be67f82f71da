/*
 * A folder of packs: each rank writes a part, and the commit file, renamed last, picks the save.
 * Saves may overlap, so none deletes what one with a higher id is writing. A bucket has no locks,
 * so there a commit replaces only the commit file that it has read.
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/random.h>

#include "format/format.h"
#include "format/pack/pack.h"
#include "write/writer.h"

/* The ids that we give out are this mark and a time, so their order is that of their saves. */
#define ID_TIME_BITS 48
#define ID_MARK ((uint64_t)0xffc4 << ID_TIME_BITS)
#define ID_TICK_NS 50000
#define COMMIT_TRIES 8

struct folder {
	int fd; /* holds the lock; -1 in a bucket */
	struct catalog *catalog;
};

static void folder_close(struct folder *folder)
{
	/* Closing would not unlock it if another thread has forked meanwhile. */
	if (folder->fd >= 0)
		flock(folder->fd, LOCK_UN);
	closep(&folder->fd);
	catalog_free(folder->catalog);
}

/* The lock keeps one process from deleting the parts that another is committing. */
static int folder_open(struct folder *folder, const char *path, int lock, struct ckptfs_error *err)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	AUTO_FREE char *absolute = NULL;

	TRY(path_absolute(path, &absolute, err));
	TRY(catalog_new(absolute, NULL, &folder->catalog, err));
	if (!path_is_url(path)) {
		folder->fd = open(absolute, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
		if (folder->fd < 0)
			return error_set(err, errno, "%s: %m", path);
		/* An unfinished folder has only one save, whose maker holds its lock. */
		if (!format_is_temporary(basename(absolute)))
			(void)TEMP_FAILURE_RETRY(flock(folder->fd, lock));
	}
	if (!format_survey(path, &survey, NULL) && survey.format == &format_dcp)
		return error_set(err, EEXIST,
				 "%s: holds a DCP checkpoint, which readers would take instead",
				 path);
	return 0;
}

/* A folder that is not there yet has none. */
static int list_names(const char *folder, struct string_list *names, struct ckptfs_error *err)
{
	int rc = path_list(folder, 0, names, err);

	return rc == -ENOENT ? 0 : rc;
}

static bool is_timed(uint64_t save_id)
{
	return (save_id ^ ID_MARK) >> ID_TIME_BITS == 0;
}

int ckptfs_new_save_id(const char *folder, uint64_t *save_id, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };
	struct timespec now;
	uint64_t other_id;
	uint32_t part;
	uint8_t gap;
	ONE_LOOK;

	TRY(path_check_writable(folder, err));
	TRY(list_names(folder, &names, err));
	if (getrandom(&gap, sizeof(gap), 0) < 0)
		return error_set(err, errno, "%s: %m", folder);
	clock_gettime(CLOCK_REALTIME, &now);
	*save_id = ID_MARK | ((uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec) / ID_TICK_NS;
	/* This clock may be behind the last writer's, and so may that of a second save. */
	for (size_t i = 0; i < names.count; i++)
		if (pack_parse_part_name(names.items[i], &other_id, &part) && is_timed(other_id) &&
		    other_id >= *save_id)
			*save_id = other_id + 1 + gap;
	return 0;
}

/* Fails as pack_read_commit() does. */
static int read_committed(const struct folder *folder, uint64_t *save_id)
{
	AUTO_FREE uint64_t *checksums = NULL;
	size_t parts;

	return pack_read_commit(folder->catalog, save_id, &checksums, &parts, NULL);
}

static int refuse_overtaken(const char *folder, uint64_t save_id, uint64_t committed,
			    struct ckptfs_error *err)
{
	if (is_timed(save_id) && is_timed(committed) && committed > save_id)
		return error_set(err, EEXIST,
				 "%s: a save that began after this one has finished, and stands",
				 folder);
	return 0;
}

/*
 * Deletes this rank's parts of earlier saves that were never committed, except the newest: it may
 * be running, or its commit file may just not be visible here yet. `committed` may be NULL.
 */
static void drop_abandoned(const struct folder *folder, uint64_t own_id, uint32_t rank,
			   const uint64_t *committed)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };
	uint64_t save_id = 0, newest_id = 0;
	int64_t newest = -1;
	struct stat status;
	uint32_t part;

	list_names(folder->catalog->path, &names, NULL);
	for (size_t i = 0; i < names.count; i++) {
		bool first = newest < 0;
		uint64_t older_id;

		if (!pack_parse_part_name(names.items[i], &save_id, &part) || part != rank ||
		    save_id > own_id || (committed && save_id == *committed) ||
		    fstatat(folder->fd, names.items[i], &status, 0))
			continue;
		older_id = save_id;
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
	CLEANUP(folder_close) struct folder opened = { .fd = -1 };
	AUTO_FREE char *path = path_join(folder, pack_part_name(save_id, part).text);
	uint64_t committed;
	int rc;
	ONE_LOOK;

	TRY(path_check_writable(folder, err));
	if (!path)
		return error_no_memory(err);
	if (part >= PACK_MAX_PARTS)
		return error_set(err, EINVAL, "%s: a save has at most %u parts", folder,
				 PACK_MAX_PARTS);
	if (!path_is_url(folder) && mkdir(folder, 0777) && errno != EEXIST)
		return error_set(err, errno, "%s: %m", folder);
	TRY(folder_open(&opened, folder, LOCK_SH, err));
	rc = read_committed(&opened, &committed);
	if (rc == 0 && committed == save_id)
		return error_set(err, EEXIST, "%s: save %016" PRIx64 " is already committed",
				 folder, save_id);
	if (rc == 0)
		TRY(refuse_overtaken(folder, save_id, committed, err));
	/* That needs the lock. A bucket does not fill up, so it can wait for the next commit. */
	if (opened.fd >= 0 && (rc == 0 || rc == -ENOENT))
		drop_abandoned(&opened, save_id, part, rc == 0 ? &committed : NULL);
	TRY(ckptfs_writer_new(path, flags, options, out, err));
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
	AUTO_FREE char *path = path_join(folder->catalog->path, PACK_COMMIT_NAME);
	const struct catalog_file *old;

	if (!path)
		return error_no_memory(err);
	old = table_get(&folder->catalog->file_paths, path, strlen(path));
	pack_header_seal(&header, PACK_COMMIT_MAGIC, checksums, parts * sizeof(*checksums));
	TRY(output_open(&out, path, false, err));
	output_require(&out, old ? &old->file : NULL);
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

static void drop_replaced(const struct folder *folder, uint64_t own_id, uint64_t replaced)
{
	CLEANUP(string_list_free) struct string_list names = { 0 }, old = { 0 };
	uint64_t save_id;
	uint32_t part;

	list_names(folder->catalog->path, &names, NULL);
	for (size_t i = 0; i < names.count; i++)
		if (pack_parse_part_name(names.items[i], &save_id, &part) &&
		    (save_id < own_id || (save_id == replaced && save_id != own_id)))
			string_list_add(&old, names.items[i]);
	path_remove(folder->catalog->path, &old, NULL);
}

/* 1, with a message, if another commit has come between. */
static int try_commit(const char *folder, uint64_t save_id, uint64_t *checksums, uint32_t parts,
		      struct ckptfs_error *err)
{
	CLEANUP(folder_close) struct folder opened = { .fd = -1 };
	uint64_t replaced = 0;
	int rc;
	ONE_LOOK;

	TRY(folder_open(&opened, folder, LOCK_EX, err));
	if (read_committed(&opened, &replaced) == 0)
		TRY(refuse_overtaken(folder, save_id, replaced, err));
	pack_expect_parts(opened.catalog, save_id, parts);
	for (uint32_t part = 0; part < parts; part++)
		TRY(pack_add_part(opened.catalog, save_id, part, &checksums[part], err));
	TRY(writer_check_tensors(opened.catalog, true, true, err));
	if (opened.fd >= 0)
		sync_parent(&opened);
	rc = write_commit(&opened, save_id, checksums, parts, err);
	if (rc == 0)
		drop_replaced(&opened, save_id, replaced);
	return rc == -EEXIST && opened.fd < 0 ? 1 : rc;
}

int ckptfs_commit(const char *folder, uint64_t save_id, uint32_t parts, struct ckptfs_error *err)
{
	AUTO_FREE uint64_t *checksums = NULL;
	int rc = 1;

	TRY(path_check_writable(folder, err));
	if (!parts || parts > PACK_MAX_PARTS)
		return error_set(err, EINVAL, "%s: a save has from 1 to %u parts", folder,
				 PACK_MAX_PARTS);
	checksums = calloc(parts, sizeof(*checksums));
	if (!checksums)
		return error_no_memory(err);
	for (int i = 0; i < COMMIT_TRIES && rc > 0; i++)
		rc = try_commit(folder, save_id, checksums, parts, err);
	return rc > 0 ? -EEXIST : rc;
}
