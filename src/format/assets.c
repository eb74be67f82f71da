/* The files beside a checkpoint that make it a model: config, tokenizer, templates and code. */
#include <fnmatch.h>
#include <libgen.h>

#include "format/folder.h"

static bool is_asset(const char *name)
{
	static const char *const patterns[] = {
		"*config.json",	   "*.py",	     "*tokenizer*.json",  "*tokenizer*.model*",
		"*.tiktoken",	   "tiktoken.model", "spiece.model",	  "sentencepiece*.model",
		"spm*.model",	   "*.spm",	     "*vocab*.json",	  "vocab*.txt",
		"merges.txt",	   "bpe.codes",	     "added_tokens.json", "special_tokens_map.json",
		"normalizer.json", "tekken.json",    "*.jinja",		  "chat_template*.json",
	};

	for (size_t i = 0; i < COUNT_OF(patterns); i++)
		if (!fnmatch(patterns[i], name, FNM_PERIOD))
			return true;
	return false;
}

/* What is absent, forbidden or no regular file is no asset. Other failures count. */
static int unless_unavailable(int rc)
{
	bool unavailable = rc == -ENOENT || rc == -ENOTDIR || rc == -EACCES || rc == -EPERM ||
			   rc == -ELOOP || rc == -EBADMSG || rc == -ENXIO;

	return unavailable ? 0 : rc;
}

static int add_asset(struct catalog *catalog, const char *folder, const char *name,
		     struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(folder, name);
	struct catalog_file *file;
	struct bytes bytes;

	if (!path)
		return error_no_memory(err);
	TRY(catalog_add_file(catalog, path, FILE_ASSET, &file, NULL, err));
	TRY(catalog_store_bytes(catalog, &file->store, 0, file->store.size, &bytes, err));
	return catalog_add_asset(catalog, name, &bytes, err);
}

int format_add_assets(struct catalog *catalog, const char *folder, struct ckptfs_error *err)
{
	CLEANUP(listing_free) struct listing listing = { 0 };

	/* With no descriptor, this asks leave to open it: it may be a link into the daemon's own
	 * mount. */
	if (catalog->guard.check)
		TRY(catalog->guard.check(catalog->guard.arg, folder, -1, err));
	TRY(listing_read(&listing, folder, err));
	for (size_t i = 0; i < listing.names.count; i++) {
		const char *name = listing.names.items[i];

		if (is_asset(name) && !catalog_asset(catalog, name))
			TRY(unless_unavailable(add_asset(catalog, folder, name, err)));
	}
	return 0;
}

int format_add_nearby_assets(struct catalog *catalog, bool is_folder, struct ckptfs_error *err)
{
	AUTO_FREE char *path = strdup(catalog->path), *under = NULL;
	char *folder = path && !is_folder ? dirname(path) : path;

	under = folder ? path_join(folder, "huggingface") : NULL;
	if (!under)
		return error_no_memory(err);
	TRY(unless_unavailable(format_add_assets(catalog, folder, err)));
	TRY(unless_unavailable(format_add_assets(catalog, under, err)));
	return is_folder ? unless_unavailable(format_add_assets(catalog, dirname(folder), err)) : 0;
}
