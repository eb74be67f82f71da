#include "cli/original.h"

#include "catalog/select.h"
#include "engine/engine.h"
#include "format/audit.h"

int original_guard(const struct original *source, struct ckptfs_error *err)
{
	source->catalog->refuses_overflow = true;
	return audit_watch(source->catalog, err);
}

int original_approve(void *source, struct progress *progress, struct ckptfs_error *err)
{
	const struct original *original = source;
	CLEANUP(engine_freep) struct engine *engine = NULL;
	struct audit audit = { .catalog = original->catalog, .progress = progress };

	TRY(engine_new(original->settings, 0, &engine, err));
	audit.workers = engine->workers;
	audit.width = engine_width(engine, original->catalog);
	return audit_run(&audit, err);
}

int original_refuse_rank_weights(const struct catalog *catalog, struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		size_t len = shared_name_len(tensor->name, tensor->name_len);

		if (len < tensor->name_len && tensor->ndim &&
		    !catalog_tensor(catalog, tensor->name, len) &&
		    dtypes[tensor->stored].kind >= DTYPE_FLOAT)
			return error_set(
				err, ENOTSUP,
				"%s: tensor '%.*s': it differs among the ranks, and a model has "
				"only one; exclude it, or write a pack, which keeps them all",
				catalog->path,
				(int)shared_name_len(tensor->stored_name, tensor->stored_name_len),
				tensor->stored_name);
	}
	return 0;
}
