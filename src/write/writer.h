/* Collects what a pack will hold. Nothing is read or written until the end. */
#pragma once

#include "store/audience.h"
#include "write/state.h"

DEFINE_CLEANUP(struct ckptfs_writer, ckptfs_writer_free)

/* ckptfs_writer_new() for a pack that is open to nobody but `readers`. */
int writer_new_for(const char *path, unsigned flags, const struct ckptfs_options *options,
		   struct audience readers, struct ckptfs_writer **out, struct ckptfs_error *err);

/*
 * The catalog that these take from must outlive the writer's work. A tensor is listed where it is
 * first declared; boxes lie in the file in the order in which they are added.
 */
int writer_declare(struct ckptfs_writer *writer, const struct tensor *tensor,
		   struct ckptfs_error *err);
int writer_add_box(struct ckptfs_writer *writer, const struct catalog *catalog,
		   const struct tensor *tensor, const struct box *box, struct ckptfs_error *err);
/* ckptfs_writer_add_tensor() from any origin. A box is cast to the source's dtype. */
int writer_add_source(struct ckptfs_writer *writer, const struct ckptfs_source *source,
		      struct origin origin, struct ckptfs_error *err);
int writer_add_values_and_assets(struct ckptfs_writer *writer, const struct catalog *catalog,
				 struct ckptfs_error *err);

/* Refuses overlaps; holes if the tensors must be `whole`; repeats unless they are `replicas`. */
int writer_check_tensors(struct catalog *contents, bool whole, bool replicas,
			 struct ckptfs_error *err);

/* Ends the adding; -EINVAL if it has ended before. */
int writer_close(struct ckptfs_writer *writer, struct ckptfs_error *err);
