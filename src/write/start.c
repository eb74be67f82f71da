/* The writer's start-then-wait form. */
#include "base/memory.h"
#include "write/finish.h"
#include "write/recall.h"
#include "write/snapshot.h"

/* The step takes the staging's recall, and gives it back only if all of it is its own. */
static int write_in_series(struct ckptfs_writer *writer, struct progress *progress,
			   struct ckptfs_error *err)
{
	struct ckptfs_staging *staging = snapshot_staging(writer->snapshot);
	uint64_t room = memory_status().available;

	writer->recall = atomic_exchange(&staging->recall, NULL);
	room += writer->recall ? writer->recall->bytes : 0;
	TRY(recall_resize(&writer->recall, div_up(writer->end, FRAME_SIZE),
			  MIN(staging->limit, room / 2), err));
	TRY(writer_write_pack(writer, progress, err));
	writer->recall->checksum = writer->header.checksum;
	recall_free(atomic_exchange(&staging->recall, TAKE(writer->recall)));
	return 0;
}

static int run(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct ckptfs_writer *writer = arg;
	int rc = writer->in_series ? write_in_series(writer, progress, err) :
				     writer_write_pack(writer, progress, err);

	snapshot_end(writer->snapshot);
	/* A disk that is full has its room back before anybody asks for the result. */
	output_close(&writer->out);
	return rc;
}

int ckptfs_writer_start(struct ckptfs_writer *writer, struct ckptfs_staging *staging,
			struct ckptfs_error *err)
{
	int rc;

	TRY(writer_close(writer, err));
	TRY(writer_find_sources(writer, staging->engine->gpus, err));
	TRY(snapshot_start(&writer->pieces, writer->end, staging, &writer->snapshot, err));
	writer->task = (struct task){ .run = run, .arg = writer };
	rc = task_start(&writer->task, err);
	writer->running = rc == 0;
	if (rc < 0)
		snapshot_end(writer->snapshot);
	return rc;
}

int ckptfs_writer_wait_copied(struct ckptfs_writer *writer, unsigned flags,
			      ckptfs_progress_fn report, void *arg, struct ckptfs_error *err)
{
	const struct progress *progress = &writer->task.progress;

	if (!writer->snapshot || flags & ~CKPTFS_WAIT_UNSTEADY)
		return error_set(err, EINVAL,
				 "%s: the writer has not started, or a flag is unknown",
				 writer->file.path);
	while (!snapshot_frees_soon(writer->snapshot, !(flags & CKPTFS_WAIT_UNSTEADY)))
		if (report && report(arg, progress->done, progress->total))
			return error_set(err, ECANCELED, "cancelled");
	return 0;
}
