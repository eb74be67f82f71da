#include "client/ipc.h"

#include "base/table.h"

struct export
{
	uint64_t base;
	struct ckptfs_ioc_buffer buffer;
};

/* Many tensors share an allocation, which is exported once. */
static int name_buffer(struct table *exports, struct arena *arena, const struct target *target,
		       struct ckptfs_ioc_buffer *buffer, struct ckptfs_error *err)
{
	const struct gpu_allocation *allocation = &target->allocation;
	struct export *export = table_get(exports, &allocation->base, sizeof(allocation->base));

	if (!export) {
		export = arena_alloc(arena, sizeof(*export));
		if (!export)
			return error_no_memory(err);
		export->base = allocation->base;
		TRY(gpu_export(allocation->gpu, allocation->base, &export->buffer, err));
		if (table_put(exports, &export->base, sizeof(export->base), export))
			return error_no_memory(err);
	}
	*buffer = export->buffer;
	buffer->offset = target->request.address - allocation->base;
	return 0;
}

int load_by_ipc(struct ckptfs_load *load, struct link *link, bool release, struct ckptfs_error *err)
{
	CLEANUP(table_free) struct table exports = { 0 };
	CLEANUP(arena_free) struct arena arena = { 0 };

	for (size_t i = 0; i < load->targets.count; i++) {
		const struct target *target = &load->targets.items[i];
		struct ckptfs_ioc_buffer buffer;

		if (target->way != CKPTFS_WAY_IPC)
			continue;
		TRY(name_buffer(&exports, &arena, target, &buffer, err));
		TRY(link_add(link, &target->request, &buffer, i, err));
	}
	return link_run(link, release ? CKPTFS_IOC_RELEASE_GPU : 0, err);
}
