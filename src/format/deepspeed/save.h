/* What the parts of DeepSpeed's reader share: the parameters, and the flat vectors that hold them.
 */
#pragma once

#include <stdio.h>

#include "format/deepspeed/files.h"
#include "format/torch/file.h"
#include "format/torch/text.h"

/* Of what an optimizer keeps for each group, such as exp_avg: how many, and how long a name. */
#define MAX_STATES 32
#define MAX_STATE_NAME 64

struct parameter {
	const char *name;
	int ndim;
	int64_t shape[CKPTFS_MAX_DIMS];
	uint64_t count; /* of its values */
};

/* The parameters that one vector holds, in its order. */
struct group {
	ARRAY(struct parameter) parameters;
	uint64_t filled; /* in stages 1 and 2, by the ranks that have been read */
};

/* A torch.save file that is open. */
struct opened {
	const struct catalog_file *entry;
	const struct torch_file *file;
};

struct save;
typedef int save_reader(struct save *save, const struct opened *from);

struct save {
	struct catalog *catalog;
	struct step_files files;
	struct torch_file model; /* rank 0's model states, which the names here point into */
	ARRAY(struct group) groups;
	struct group frozen;	    /* in stage 3 */
	struct table left_out;	    /* names in `module` */
	struct allowance allowance; /* for aliases */
	int64_t step;		    /* tells rank 0's optimizer from that of another save */

	/* While a list of files is read: */
	save_reader *read;
	size_t turn;
	const struct group *group; /* whose universal files they are */
	size_t each;		   /* how many a parameter has */

	struct buf name, nesting;
	struct ckptfs_error *err;
};

void save_free(struct save *save);

/* Opens each file in turn. */
int save_read_each(struct save *save, const struct string_list *names, save_reader *read);

/* A stored tensor that has no gaps, as its values in a row. */
struct vector {
	const struct store *store;
	struct torch_extent extent;
	struct torch_tensor tensor;
	uint64_t count;
};

/* `what` names it in a message. */
int vector_find(struct save *save, const struct opened *from, pickle_ref ref, const char *what,
		struct vector *out);

/* Makes `save->name` module.NAME or, with a `state`, optimizer.NAME.STATE. */
int save_name(struct save *save, const char *name, const char *state);
int save_keep_nesting(struct save *save, const char **out);
/* The parameter's tensor of that name, which is added if it is new. */
int save_tensor(struct save *save, const struct parameter *parameter, const char *state,
		const struct vector *like, struct tensor **out);
/* Says that `count` values of a vector, from `from`, are the tensor's from row-major place `to`. */
int save_place(struct save *save, struct tensor *tensor, uint64_t to, const struct vector *vector,
	       uint64_t from, uint64_t count);
/* Adds a stored tensor in its own shape, or a whole number, as optimizer.NAME.STATE. */
int save_add_whole(struct save *save, const char *name, const char *state,
		   const struct opened *from, pickle_ref ref);
/* Adds the optimizer's settings, such as the learning rates. */
int save_add_settings(struct save *save, const struct opened *from, pickle_ref param_groups);

/* The two places where the optimizer's masters and states may be. */
int partitions_scan(struct save *save);
int universal_scan(struct save *save);
/* Joins stage 3's frozen parameters. */
int partitions_scan_frozen(struct save *save);
