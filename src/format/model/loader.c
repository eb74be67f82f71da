#include "format/model/loader.h"

#include <limits.h>
#include <stdio.h>

#include "format/index.h"
#include "format/model/config.h"
#include "format/model/names.h"
#include "format/table.h"
#include "parse/json.h"

int loader_read_file(const struct listing *folder, const char *name, struct buf *text,
		     struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(folder->path, name);
	struct file file;
	CLEANUP(io_free) struct io io = { 0 };
	int rc = path ? file_find(&file, path, &io, err) : error_no_memory(err);
	struct source source;

	if (rc == -ENOENT || rc == -ENOTDIR || rc == -EACCES || rc == -EBADMSG || rc == -ELOOP)
		return 0;
	TRY(rc);
	source = source_of_file(&file, &io);
	if (source.size > MAX_JSON_SIZE)
		return 0;
	if (!buf_extend(text, source.size))
		return error_no_memory(err);
	return source_read(&source, text->data, source.size, 0, err);
}

static int probe_named(const struct listing *folder, const char *name, struct string_list *members,
		       struct ckptfs_error *err)
{
	/* A missing one makes a checkpoint that fails to open, and never another's weights. */
	if (format_is_description(name) && !strchr(name, '/'))
		return index_probe_named(folder, name, NULL, members, err);
	return names_add(members, name, err) ?: 1;
}

static int probe_usual(const struct listing *folder, const char *const *names,
		       struct string_list *members, struct ckptfs_error *err)
{
	for (; *names; names++) {
		char index[NAME_MAX + 1];
		const char *found;
		int rc;

		snprintf(index, sizeof(index), "%s.index.json", *names);
		found = names_find(&folder->names, index);
		rc = found ? index_probe_named(folder, found, strrchr(*names, '.'), members, err) :
			     0;
		if (rc)
			return rc;
		found = names_find(&folder->names, *names);
		if (found)
			return names_add(members, found, err) ?: 1;
	}
	return 0;
}

static int pass_over(void *arg, const struct json_string *string)
{
	(void)arg, (void)string;
	return 0;
}

/* 1 if the config speaks of its weights' name, but is too damaged to be believed. */
static int hides_weights(const struct buf *config, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf copy = { 0 };

	if (!config->len || !memmem(config->data, config->len, WEIGHTS_KEY, strlen(WEIGHTS_KEY)))
		return 0;
	buf_add(&copy, config->data, config->len);
	TRY(buf_check(&copy, err));
	return json_each_string((struct json_text){ copy.data, copy.len }, pass_over, NULL, NULL) <
	       0;
}

int loader_probe(const struct listing *folder, struct string_list *members,
		 struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf config = { 0 };
	const char *named;
	int found = 0;

	if (listing_has(folder, CONFIG_NAME)) {
		TRY(loader_read_file(folder, CONFIG_NAME, &config, err));
		TRY(found = hides_weights(&config, err));
		/* Read in place of an index, it fails with what is wrong and where. */
		if (found)
			return names_add(members, CONFIG_NAME, err) ?: 1;
		named = config_take_string(&config, WEIGHTS_KEY);
		while (named && !strncmp(named, "./", 2))
			named += 2;
		found = named ? probe_named(folder, named, members, err) :
				probe_usual(folder, model_weights, members, err);
	}
	if (found || !listing_has(folder, ADAPTER_CONFIG_NAME))
		return found;
	return probe_usual(folder, adapter_weights, members, err);
}

static int find_tagged(const struct listing *folder, const char *name, char **out,
		       struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf tag = { 0 };
	char *step;
	size_t len;

	TRY(loader_read_file(folder, name, &tag, err));
	if (!tag.len)
		return 0;
	/* DeepSpeed strips the text and joins it to the folder, so users write it in these ways. */
	step = tag.data + strspn(tag.data, " \t\r\n");
	while (!strncmp(step, "./", 2))
		step += 2;
	len = strcspn(step, "\r\n");
	while (len && strchr(" \t/", step[len - 1]))
		len--;
	step[len] = '\0';
	if (!listing_has(folder, step))
		return 0;
	*out = path_join(folder->path, step);
	return *out ? 0 : error_no_memory(err);
}

static int find_snapshot(const struct listing *folder, char **out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf commit = { 0 };
	size_t len;

	TRY(loader_read_file(folder, "refs/main", &commit, err));
	len = commit.len ? strspn(commit.data, "0123456789abcdef") : 0;
	if (!len || commit.data[len + strspn(commit.data + len, " \r\n")])
		return 0;
	if (asprintf(out, "%s/snapshots/%.*s", folder->path, (int)len, commit.data) >= 0)
		return 0;
	*out = NULL;
	return error_no_memory(err);
}

int loader_find_current(const struct listing *folder, char **out, struct ckptfs_error *err)
{
	static const char *const tags[] = { "latest", "latest_universal" };

	*out = NULL;
	if (listing_has(folder, "snapshots") && listing_has(folder, "refs"))
		return find_snapshot(folder, out, err);
	for (size_t i = 0; i < COUNT_OF(tags); i++)
		if (listing_has(folder, tags[i]))
			return find_tagged(folder, tags[i], out, err);
	return 0;
}
