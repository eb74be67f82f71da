/* The directory of a zip as torch.save writes it: members that are stored, under one folder. */
#pragma once

#include "base/table.h"
#include "store/crc_log.h"

struct zip_member {
	const char *name; /* without the folder, and with no NUL after it */
	uint16_t name_len, full_name_len;
	bool is_stored;
	uint32_t crc; /* 0 if the writer computed none */
	uint64_t header, size;
	uint64_t data; /* 0 until zip_locate() */
};

struct zip {
	const struct source *source;
	struct zip_member *members;
	size_t count;
	uint64_t data_end;
	struct table names;
	uint8_t *directory;
};

/* Whether these leading bytes begin a zip whose first member has this name under its folder. */
bool zip_begins_with(const uint8_t *head, size_t len, const char *name);

int zip_read(struct zip *zip, const struct source *source, struct ckptfs_error *err);
/*
 * For a zip whose end is out of reach: finds the members in `source`, which is its beginning, up to
 * the one named `last`, whose size is left unbounded.
 */
int zip_read_front(struct zip *zip, const struct source *source, const char *last,
		   struct ckptfs_error *err);
void zip_free(struct zip *zip);

struct zip_member *zip_find(const struct zip *zip, const char *name);
/* Sets `data`, which takes a read of the member's own header. */
int zip_locate(const struct zip *zip, struct zip_member *member, struct ckptfs_error *err);
/*
 * -EBADMSG if the member's bytes disagree with its CRC, and 1 if it has none. `log` may be NULL; it
 * is that of the file in which the zip begins at `base`.
 */
int zip_verify(const struct zip *zip, struct zip_member *member, const struct crc_log *log,
	       uint64_t base, struct ckptfs_error *err);
