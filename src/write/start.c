/* The writer's start-then-wait form. */
#include "write/snapshot.h"

static int run(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct ckptfs_writer *writer = arg;
	int rc = writer_write_pack(writer, progress, err);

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
	TRY(snapshot_start(writer, staging, &writer->snapshot, err));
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
