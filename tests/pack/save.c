/* Usage: save FOLDER ID PARTS PART|commit|id. One step of a save by several ranks. */
#include <ckptfs/ckptfs.h>
#include <stdio.h>

#include "base/util.h"

#define ROW 2048
#define REPLICA 32768

static int save_part(const char *folder, const char *id, int64_t parts, int64_t part,
		     struct ckptfs_error *err)
{
	static int32_t row[ROW], replica[REPLICA];
	const struct ckptfs_source sources[] = {
		{ "rows", 4, CKPTFS_I32, 2, (int64_t[]){ parts, ROW }, (int64_t[]){ part, 0 },
		  (int64_t[]){ 1, ROW }, row, CKPTFS_MEMORY_HOST },
		{ "replica", 7, CKPTFS_I32, 1, (int64_t[]){ REPLICA }, .data = replica },
	};
	uint64_t save_id = strtoull(id, NULL, 10);
	struct ckptfs_writer *writer;
	int rc;

	for (size_t i = 0; i < ROW; i++)
		row[i] = save_id * 1000 + part;
	for (size_t i = 0; i < REPLICA; i++)
		replica[i] = save_id;
	TRY(ckptfs_writer_new_part(folder, save_id, part, part % 2 ? CKPTFS_WRITE_COMPRESS : 0,
				   NULL, &writer, err));
	rc = ckptfs_writer_add_value(writer, "step", 4, id, NULL, 0, err);
	for (size_t i = 0; i < COUNT_OF(sources) && rc == 0; i++)
		rc = ckptfs_writer_add_tensor(writer, &sources[i], err);
	if (rc == 0)
		rc = ckptfs_writer_finish(writer, NULL, NULL, err);
	ckptfs_writer_free(writer);
	return rc;
}

static int print_new_id(const char *folder, struct ckptfs_error *err)
{
	uint64_t save_id;

	TRY(ckptfs_new_save_id(folder, &save_id, err));
	printf("%" PRIu64 "\n", save_id);
	return 0;
}

int main(int argc, char **argv)
{
	struct ckptfs_error err;
	int64_t parts;
	int rc;

	if (argc != 5)
		return 1;
	parts = strtol(argv[3], NULL, 10);
	if (!strcmp(argv[4], "id"))
		rc = print_new_id(argv[1], &err);
	else if (!strcmp(argv[4], "commit"))
		rc = ckptfs_commit(argv[1], strtoull(argv[2], NULL, 10), parts, &err);
	else
		rc = save_part(argv[1], argv[2], parts, strtol(argv[4], NULL, 10), &err);
	if (rc < 0)
		fprintf(stderr, "%s\n", err.message);
	return rc < 0 ? 2 : 0;
}
