/*
 * A folder of packs: each rank writes a part, and the commit file, renamed last, picks the save.
 * Saves may overlap, so none deletes what one with a higher id is writing.
 */
#include <dirent.h>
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

static bool is_timed(uint64_t save_id)
{
	return (save_id ^ ID_MARK) >> ID_TIME_BITS == 0;
}

int ckptfs_new_save_id(const char *folder, uint64_t *save_id, struct ckptfs_error *err)
{
	CLEANUP(closedirp) DIR *listing = opendir(folder);
	struct timespec now;
	uint64_t other_id;
	uint32_t part;
	uint8_t gap;

	if ((!listing && errno != ENOENT) || getrandom(&gap, sizeof(gap), 0) < 0)
		return error_set(err, errno, "%s: %m", folder);
	clock_gettime(CLOCK_REALTIME, &now);
	*save_id = ID_MARK | ((uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec) / ID_TICK_NS;
	/* This clock may be behind the last writer's, and so may that of a second save. */
	while (listing && next_part(&(struct folder){ .listing = listing }, &other_id, &part))
		if (is_timed(other_id) && other_id >= *save_id)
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
	uint64_t save_id, newest_id = 0;
	int64_t newest = -1;
	struct stat status;
	const char *name;
	uint32_t part;

	while ((name = next_part(folder, &save_id, &part))) {
		uint64_t older_id = save_id;
		bool first = newest < 0;

		if (part != rank || save_id > own_id || (committed && save_id == *committed) ||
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
	uint64_t committed;
	int rc;

	if (part >= PACK_MAX_PARTS)
		return error_set(err, EINVAL, "%s: a save has at most %u parts", folder,
				 PACK_MAX_PARTS);
	if (mkdir(folder, 0777) && errno != EEXIST)
		return error_set(err, errno, "%s: %m", folder);
	TRY(folder_open(&opened, folder, LOCK_SH, err));
	rc = read_committed(&opened, &committed);
	if (rc == 0 && committed == save_id)
		return error_set(err, EEXIST, "%s: save %016" PRIx64 " is already committed",
				 folder, save_id);
	if (rc == 0)
		TRY(refuse_overtaken(folder, save_id, committed, err));
	if (rc == 0 || rc == -ENOENT)
		drop_abandoned(&opened, save_id, part, rc == 0 ? &committed : NULL);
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
	uint64_t other_id, replaced = 0;
	const char *name;
	uint32_t part;

	if (!parts || parts > PACK_MAX_PARTS)
		return error_set(err, EINVAL, "%s: a save has from 1 to %u parts", folder,
				 PACK_MAX_PARTS);
	checksums = calloc(parts, sizeof(*checksums));
	if (!checksums)
		return error_no_memory(err);
	TRY(folder_open(&opened, folder, LOCK_EX, err));
	if (read_committed(&opened, &replaced) == 0)
		TRY(refuse_overtaken(folder, save_id, replaced, err));
	for (part = 0; part < parts; part++)
		TRY(pack_add_part(opened.catalog, save_id, part, &checksums[part], err));
	TRY(writer_check_tensors(opened.catalog, true, true, err));
	sync_parent(&opened);
	TRY(write_commit(&opened, save_id, checksums, parts, err));
	while ((name = next_part(&opened, &other_id, &part)))
		if (other_id < save_id || (other_id == replaced && other_id != save_id))
			unlinkat(opened.fd, name, 0);
	return 0;
}
