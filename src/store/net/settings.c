#include "store/net/settings.h"

#include <ctype.h>
#include <pwd.h>

#include "store/file.h"

#define MAX_SETTING_FILE (4 * MIB)

const char *setting(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value ? value : NULL;
}

bool setting_is_on(const char *name)
{
	const char *value = setting(name) ?: "";

	return !strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") ||
	       !strcasecmp(value, "on");
}

void add_expanded(struct buf *out, const char *path)
{
	const char *home = setting("HOME");
	struct passwd user, *known = NULL;
	char room[4096];

	if (strncmp(path, "~/", 2) != 0) {
		buf_puts(out, path);
		return;
	}
	if (!home)
		getpwuid_r(geteuid(), &user, room, sizeof(room), &known);
	buf_printf(out, "%s%s", known ? known->pw_dir : home ?: "", path + 1);
}

int read_setting_file(const char *path, struct buf *out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf whole = { 0 };
	AUTO_CLOSE int fd = -1;
	char part[4096];
	ssize_t got = 0;

	add_expanded(&whole, path);
	TRY(buf_check(&whole, err));
	fd = file_open_path(whole.data);
	buf_puts(out, "");
	while (fd >= 0 && out->len < MAX_SETTING_FILE &&
	       (got = TEMP_FAILURE_RETRY(read(fd, part, sizeof(part)))) > 0)
		buf_add(out, part, (size_t)got);
	if (fd < 0 || got)
		return error_set(err, got > 0 ? EFBIG : errno, "%s: %s", whole.data,
				 strerror(got > 0 ? EFBIG : errno));
	while (out->len && isspace((unsigned char)out->data[out->len - 1]))
		out->data[--out->len] = '\0';
	return buf_check(out, err);
}
