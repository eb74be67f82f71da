/* One generation of a checkpoint, or the reason why it cannot be read. Thread-safe. */
#pragma once

#include "fs/resolve.h"
#include "view/view.h"

struct snapshot {
	struct catalog *catalog; /* NULL if it cannot be read */
	struct ckptfs_error error;
	uint64_t stamp; /* differs whenever anything that it shows does */
	int64_t mtime_ns;
	struct audience audience;
	struct tensor_list weights; /* of the model in safetensors/ */

	/* Made when first asked for, under `lock`. */
	pthread_mutex_t lock;
	struct view *summary, *manifest, *data;
	struct view_folder model;
	struct ckptfs_error model_error;
	bool model_tried;

	/* private */
	uint64_t private_assets; /* a hash of those left out */
	_Atomic unsigned refs;
};

/* Fails only for want of memory: any other trouble makes a snapshot without a catalog. */
int snapshot_open(const char *path, const struct ckptfs_options *options,
		  const struct path_rules *rules, struct snapshot **out, struct ckptfs_error *err);
/* Turns a snapshot that nobody else has seen into a failed one. */
void snapshot_refuse(struct snapshot *snapshot, const struct ckptfs_error *why);
struct snapshot *snapshot_ref(struct snapshot *snapshot);
void snapshot_unref(struct snapshot *snapshot);
DEFINE_CLEANUP(struct snapshot, snapshot_unref)

/* -ESTALE if its files, or who may read them, have changed. It must have a catalog. */
int snapshot_check(const struct snapshot *snapshot, const struct path_rules *rules,
		   struct ckptfs_error *err);
/* Whether opening it again would find assets of the same names. `assets` is the option, or NULL. */
bool snapshot_has_assets(const struct snapshot *snapshot, const struct path_rules *rules,
			 const char *assets, bool is_folder);
/* Roughly the memory that it takes. */
uint64_t snapshot_weight(const struct snapshot *snapshot);
