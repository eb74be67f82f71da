#include "parse/zip.h"

#include <endian.h>

#include "catalog/catalog.h"

#define LOCAL_SIZE 30
#define CENTRAL_SIZE 46
#define DESCRIPTOR_SIZE 16
#define END_SIZE 22
#define LOCATOR_SIZE 20
#define END64_SIZE 56

#define HAS_DESCRIPTOR 8 /* a flag */
#define IS_ENCRYPTED 1	 /* a flag */
#define MAX_DIRECTORY_SIZE (256 * MIB)
#define MAX_FRONT_MEMBERS 16

static uint64_t number(const uint8_t *at, size_t size)
{
	uint64_t value = 0;

	memcpy(&value, at, size);
	return le64toh(value);
}

static bool is_record(const uint8_t *at, const char *signature)
{
	return !memcmp(at, signature, 4);
}

static int damaged(const struct zip *zip, const char *why, struct ckptfs_error *err)
{
	return error_set(err, EBADMSG, "%s: bad zip: %s", zip->source->name, why);
}

static void set_name(struct zip_member *member, const uint8_t *name, uint16_t len)
{
	const uint8_t *slash = memchr(name, '/', len), *own = slash ? slash + 1 : name;

	member->name = (const char *)own;
	member->name_len = (uint16_t)(name + len - own);
	member->full_name_len = len;
}

static bool is_named(const struct zip_member *member, const char *name)
{
	return member->name_len == strlen(name) && !memcmp(member->name, name, member->name_len);
}

/* Fills in the name and `data` from a local header in memory; false if there is none. */
static bool take_local(struct zip_member *member, const uint8_t *bytes, size_t len, size_t at)
{
	const uint8_t *header;

	if (at + LOCAL_SIZE > len)
		return false;
	header = bytes + at;
	if (!is_record(header, "PK\3\4") || at + LOCAL_SIZE + number(header + 26, 2) > len)
		return false;
	set_name(member, header + LOCAL_SIZE, (uint16_t)number(header + 26, 2));
	member->header = at;
	member->data = at + LOCAL_SIZE + member->full_name_len + number(header + 28, 2);
	member->is_stored = !number(header + 8, 2);
	return true;
}

bool zip_begins_with(const uint8_t *head, size_t len, const char *name)
{
	struct zip_member first;

	return take_local(&first, head, len, 0) && is_named(&first, name);
}

/* The last bytes of the source, in zip->directory. */
struct tail {
	uint64_t offset, size;
};

static int read_tail(struct zip *zip, struct tail *tail, uint64_t size, struct ckptfs_error *err)
{
	tail->size = MIN(size, zip->source->size);
	tail->offset = zip->source->size - tail->size;
	free(zip->directory);
	zip->directory = malloc(tail->size + 1);
	if (!zip->directory)
		return error_no_memory(err);
	return source_read(zip->source, zip->directory, tail->size, tail->offset, err);
}

/* The end record, which only its own comment may follow. */
static const uint8_t *find_end(const struct zip *zip, const struct tail *tail)
{
	for (size_t comment = 0; comment + END_SIZE <= tail->size; comment++) {
		const uint8_t *end = zip->directory + tail->size - comment - END_SIZE;

		if (is_record(end, "PK\5\6") && number(end + 20, 2) == comment)
			return end;
	}
	return NULL;
}

/* Sets `count` and `data_end`, where the central directory begins. */
static int read_end(struct zip *zip, struct tail *tail, struct ckptfs_error *err)
{
	const uint8_t *end, *end64;

	TRY(read_tail(zip, tail, LOCATE_PREFETCH, err));
	end = find_end(zip, tail);
	if (!end || (tail->offset && end - zip->directory < LOCATOR_SIZE + END64_SIZE)) {
		TRY(read_tail(zip, tail, UINT16_MAX + END_SIZE + LOCATOR_SIZE + END64_SIZE, err));
		end = find_end(zip, tail);
	}
	if (!end)
		return damaged(zip, "truncated or overwritten: its directory is missing", err);
	zip->count = number(end + 10, 2);
	zip->data_end = number(end + 16, 4);
	if (end - zip->directory < LOCATOR_SIZE + END64_SIZE)
		return 0;
	end64 = end - LOCATOR_SIZE - END64_SIZE;
	if (is_record(end - LOCATOR_SIZE, "PK\6\7") && is_record(end64, "PK\6\6")) {
		zip->count = number(end64 + 32, 8);
		zip->data_end = number(end64 + 48, 8);
	}
	return 0;
}

/* Extra field 1 holds, in order, those of the three numbers that overflow 32 bits. */
static void widen(uint64_t numbers[3], const uint8_t *extra, size_t len)
{
	for (size_t at = 0; at + 4 <= len; at += 4 + number(extra + at + 2, 2)) {
		size_t next = at + 4, end = MIN(next + number(extra + at + 2, 2), len);

		for (int i = 0; i < 3 && number(extra + at, 2) == 1; i++) {
			if (numbers[i] == UINT32_MAX && next + 8 <= end) {
				numbers[i] = number(extra + next, 8);
				next += 8;
			}
		}
	}
}

/* The length of the central record, or 0 if there is none in `room` bytes. */
static size_t take_central(struct zip_member *member, const uint8_t *record, size_t room)
{
	size_t name_len, extra_len, len;
	uint64_t numbers[3];

	if (room < CENTRAL_SIZE || !is_record(record, "PK\1\2"))
		return 0;
	name_len = number(record + 28, 2);
	extra_len = number(record + 30, 2);
	len = CENTRAL_SIZE + name_len + extra_len + number(record + 32, 2);
	if (len > room)
		return 0;
	numbers[0] = number(record + 24, 4);
	numbers[1] = number(record + 20, 4);
	numbers[2] = number(record + 42, 4);
	widen(numbers, record + CENTRAL_SIZE + name_len, extra_len);
	set_name(member, record + CENTRAL_SIZE, (uint16_t)name_len);
	member->is_stored = !number(record + 10, 2) && !(number(record + 8, 2) & IS_ENCRYPTED);
	member->crc = (uint32_t)number(record + 16, 4);
	member->size = MIN(numbers[0], numbers[1]);
	member->header = numbers[2];
	return len;
}

static int enter_name(struct zip *zip, const struct zip_member *member, struct ckptfs_error *err)
{
	int rc = table_put(&zip->names, member->name, member->name_len, member);

	if (rc == -EEXIST)
		return error_set(err, EBADMSG, "%s: bad zip: duplicate member '%.*s'",
				 zip->source->name, member->name_len, member->name);
	return rc ? error_no_memory(err) : 0;
}

int zip_read(struct zip *zip, const struct source *source, struct ckptfs_error *err)
{
	struct tail tail;
	uint64_t size, at;

	zip->source = source;
	TRY(read_end(zip, &tail, err));
	size = source->size - zip->data_end;
	if (zip->data_end > source->size || zip->count > size / CENTRAL_SIZE)
		return damaged(zip, "its directory lies outside it", err);
	if (size > MAX_DIRECTORY_SIZE)
		return error_set(err, EFBIG, "%s: its zip directory is past the limit of 256 MiB",
				 source->name);
	if (size > tail.size)
		TRY(read_tail(zip, &tail, size, err));
	zip->members = calloc(zip->count + 1, sizeof(*zip->members));
	if (!zip->members)
		return error_no_memory(err);
	at = zip->data_end - tail.offset;
	for (size_t i = 0; i < zip->count; i++) {
		size_t len = take_central(&zip->members[i], zip->directory + at, tail.size - at);

		if (!len)
			return damaged(zip, "its directory is damaged", err);
		TRY(enter_name(zip, &zip->members[i], err));
		at += len;
	}
	return 0;
}

/* Sets the size, and returns where the next member begins; `len` if that is not in sight. */
static size_t measure_front(struct zip_member *member, const uint8_t *bytes, size_t len)
{
	if (!(number(bytes + member->header + 6, 2) & HAS_DESCRIPTOR)) {
		member->size = number(bytes + member->header + 18, 4);
		return member->data + member->size;
	}
	for (size_t at = member->data; at + DESCRIPTOR_SIZE <= len; at++) {
		member->size = at - member->data;
		if (is_record(bytes + at, "PK\7\10") && number(bytes + at + 8, 4) == member->size)
			return at + DESCRIPTOR_SIZE;
	}
	return len;
}

int zip_read_front(struct zip *zip, const struct source *source, const char *last,
		   struct ckptfs_error *err)
{
	struct tail all;

	zip->source = source;
	zip->members = calloc(MAX_FRONT_MEMBERS, sizeof(*zip->members));
	if (!zip->members)
		return error_no_memory(err);
	TRY(read_tail(zip, &all, source->size, err));
	for (size_t at = 0; zip->count < MAX_FRONT_MEMBERS;) {
		struct zip_member *member = &zip->members[zip->count++];

		if (!take_local(member, zip->directory, all.size, at))
			break;
		TRY(enter_name(zip, member, err));
		if (is_named(member, last)) {
			member->size = INT64_MAX;
			return 0;
		}
		at = measure_front(member, zip->directory, all.size);
	}
	return damaged(zip, "no tensor data is near its beginning", err);
}

void zip_free(struct zip *zip)
{
	free(zip->members);
	free(zip->directory);
	table_free(&zip->names);
}

struct zip_member *zip_find(const struct zip *zip, const char *name)
{
	return table_get(&zip->names, name, strlen(name));
}

int zip_locate(const struct zip *zip, struct zip_member *member, struct ckptfs_error *err)
{
	uint8_t header[LOCAL_SIZE];
	uint64_t data;

	if (!member->is_stored)
		return error_set(err, ENOTSUP,
				 "%s: the zip member '%.*s' is compressed, which torch.save never "
				 "does; repack it with 'zip -0'",
				 zip->source->name, member->name_len, member->name);
	if (member->data)
		return 0;
	TRY(source_read(zip->source, header, sizeof(header), member->header, err));
	data = member->header + LOCAL_SIZE + member->full_name_len + number(header + 28, 2);
	if (!is_record(header, "PK\3\4") || number(header + 26, 2) != member->full_name_len ||
	    data > zip->data_end || member->size > zip->data_end - data)
		return error_set(err, EBADMSG,
				 "%s: bad zip: '%.*s' is not where its directory says",
				 zip->source->name, member->name_len, member->name);
	member->data = data;
	return 0;
}

int zip_verify(const struct zip *zip, struct zip_member *member, const struct crc_log *log,
	       uint64_t base, struct ckptfs_error *err)
{
	uint32_t crc;

	TRY(zip_locate(zip, member, err));
	if (!member->crc)
		return member->size > 0;
	TRY(crc_log_sum(log, base, zip->source, member->data, member->size, &crc, err));
	if (crc != member->crc)
		return error_set(err, EBADMSG, "%s: the zip member '%.*s' fails its CRC check",
				 zip->source->name, member->name_len, member->name);
	return 0;
}
