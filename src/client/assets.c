/* The files that make a checkpoint a model. */
#include "client/checkpoint.h"
#include "view/view.h"

size_t ckptfs_asset_count(const struct ckptfs *ckpt)
{
	return ckpt->catalog->assets.count;
}

const char *ckptfs_asset_name(const struct ckptfs *ckpt, size_t asset)
{
	return asset < ckpt->catalog->assets.count ? ckpt->catalog->assets.items[asset]->name :
						     NULL;
}

int ckptfs_asset_read(struct ckptfs *ckpt, const char *name, char **data, size_t *len,
		      struct ckptfs_error *err)
{
	const struct asset *asset = catalog_asset(ckpt->catalog, name);
	CLEANUP(buf_free) struct buf bytes = { 0 };
	CLEANUP(view_freep) struct view *view = NULL;
	struct engine *engine;

	if (!asset)
		return error_set(err, ENOENT, "%s: it has no asset '%s'", ckpt->catalog->path,
				 name);
	TRY(checkpoint_engine(ckpt, &engine, err));
	TRY(view_bytes(ckpt->catalog, &asset->bytes, &view, err));
	TRY(view_read_all(view, engine, &bytes, err));
	*len = bytes.len;
	*data = TAKE(bytes.data);
	return 0;
}
