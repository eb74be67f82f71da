#include "store/relative.h"

#define UP "../"

int path_real(const char *path, char **out, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL, *name = NULL, *folder = NULL;

	TRY(path_absolute(path, &absolute, err));
	if (path_is_url(absolute)) {
		*out = TAKE(absolute);
		return 0;
	}
	*out = realpath(absolute, NULL);
	if (*out)
		return 0;
	name = strdup(basename(absolute));
	path_to_parent(absolute);
	folder = name ? realpath(absolute, NULL) : NULL;
	*out = folder ? path_join(folder, name) : NULL;
	return *out ? 0 : error_set(err, errno, "%s: %m", path);
}

int path_refer(const char *from, const char *to, char **out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf reference = { 0 };
	AUTO_FREE char *folder = strdup(from);

	if (!folder)
		return error_no_memory(err);
	for (; path_to_parent(folder); buf_puts(&reference, UP)) {
		if (!path_below(to, folder))
			continue;
		buf_puts(&reference, path_below(to, folder));
		TRY(buf_check(&reference, err));
		*out = TAKE(reference.data);
		return 0;
	}
	return error_set(err, EXDEV, "%s: no relative path leads to %s", from, to);
}

static bool is_names(const char *text)
{
	for (size_t len;; text += len + 1) {
		len = strcspn(text, "/");
		if (len <= 2 && strspn(text, ".") == len)
			return false;
		if (!text[len])
			return true;
	}
}

int path_follow(const char *from, const char *reference, char **out, struct ckptfs_error *err)
{
	AUTO_FREE char *folder = strdup(from);
	const char *rest = reference;
	bool inside;

	if (!folder)
		return error_no_memory(err);
	for (inside = path_to_parent(folder); inside && !strncmp(rest, UP, strlen(UP));
	     rest += strlen(UP))
		inside = path_to_parent(folder);
	if (!inside || !is_names(rest))
		return error_set(err, EBADMSG, "%s: '%s' is no relative path that can be followed",
				 from, reference);
	*out = path_join(folder, rest);
	return *out ? 0 : error_no_memory(err);
}
