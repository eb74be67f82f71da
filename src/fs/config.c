#include "fs/config.h"

#include <pwd.h>
#include <stdio.h>

#include "fs/mountpoint.h"
#include "fs/resolve.h"
#include "store/path.h"

/* What mount(8) and fstab may pass, with or without "no". It means nothing here or is overruled. */
static const char *const ignored[] = {
	"defaults",
	"ro",
	"rw",
	"suid",
	"dev",
	"auto",
	"user",
	"users",
	"owner",
	"group",
	"nofail",
	"_netdev",
	"comment",
	"helper",
	"uhelper",
	"atime",
	"diratime",
	"relatime",
	"strictatime",
	"lazytime",
	"iversion",
	"sync",
	"async",
	"dirsync",
	"mand",
	"symfollow",
	"silent",
	"loud",
	"default_permissions",
};

static bool is_ignored(const char *key)
{
	for (size_t i = 0; i < COUNT_OF(ignored); i++)
		if (!strcmp(key, ignored[i]) ||
		    (!strncmp(key, "no", 2) && !strcmp(key + 2, ignored[i])))
			return true;
	return !*key || !strncasecmp(key, "x-", 2);
}

/* USER, or UID:GID for one that has no name. */
static int set_user(struct mount_config *config, char *value, struct ckptfs_error *err)
{
	const char *user = strsep(&value, ":");
	const struct passwd *known = getpwnam(user);
	uint64_t uid = 0, gid = 0;

	if (geteuid() != 0)
		return error_set(err, EPERM, "run_as: only root can run as another user");
	if (value) {
		TRY(parse_number("run_as", user, 0, UINT32_MAX - 1, &uid, err));
		TRY(parse_number("run_as", value, 0, UINT32_MAX - 1, &gid, err));
		known = NULL;
	} else if (!known) {
		return error_set(err, EINVAL, "run_as: '%s' is neither a user's name nor UID:GID",
				 user);
	}
	config->drops_root = true;
	config->uid = known ? known->pw_uid : (uid_t)uid;
	config->gid = known ? known->pw_gid : (gid_t)gid;
	snprintf(config->user, sizeof(config->user), "%s", known ? known->pw_name : "");
	return 0;
}

static int turn_on(bool *flag, const char *key, const char *value, struct ckptfs_error *err)
{
	*flag = true;
	return value ? error_set(err, EINVAL, "%s: takes no value", key) : 0;
}

static int set_option(struct mount_config *config, char *value, struct ckptfs_error *err)
{
	const struct {
		const char *key;
		bool *flag;
	} switches[] = { { "keep_gpu", &config->keep_gpu },
			 { "allow_other", &config->allow_other },
			 { "auto_unmount", &config->auto_unmount },
			 { "noexec", &config->noexec } };
	const char *key = strsep(&value, "=");
	const struct option_spec *spec = option_specs;

	for (size_t i = 0; i < COUNT_OF(switches); i++)
		if (!strcmp(key, switches[i].key))
			return turn_on(switches[i].flag, key, value, err);
	/* As in "user,exec", where the first implies noexec. */
	if (!strcmp(key, "exec")) {
		config->noexec = false;
		return 0;
	}
	if (!strcmp(key, "remount"))
		return error_set(err, EINVAL,
				 "remount: to change a mount's options, unmount it first");
	while (spec->key && strcmp(spec->key, key) != 0)
		spec++;
	if (!spec->key && strcmp(key, "run_as") != 0 && strcmp(key, "passthrough") != 0) {
		if (config->sloppy || is_ignored(key))
			return 0;
		return error_set(err, EINVAL, "unknown mount option '%s'", key);
	}
	if (!value)
		return error_set(err, EINVAL, "%s: needs a value, as in %s=...", key, key);
	if (spec->key)
		return spec->set(config->options, value, err);
	TRY(strcmp(key, "run_as") ?
		    parse_size(key, value, 0, INT64_MAX, &config->passthrough, err) :
		    set_user(config, value, err));
	if (config->passthrough && (config->drops_root || geteuid() != 0))
		return error_set(err, EPERM, "passthrough: needs a daemon that runs as root");
	return 0;
}

int config_parse(struct mount_config *config, const char *list, struct ckptfs_error *err)
{
	AUTO_FREE char *option = malloc(strlen(list) + 1);

	if (!option)
		return error_no_memory(err);
	for (const char *at = list; *at; at += *at == ',') {
		bool quoted = false;
		char *end = option;

		for (; *at && (quoted || *at != ','); at++) {
			if (*at == '"')
				quoted = !quoted;
			else /* other backslashes belong to a glob */
				*end++ =
					*at == '\\' && (at[1] == ',' || at[1] == '"') ? *++at : *at;
		}
		if (quoted)
			return error_set(err, EINVAL, "a quote is left open in the options '%s'",
					 list);
		*end = '\0';
		TRY(set_option(config, option, err));
	}
	return 0;
}

/* A file keeps its last name even if that is a symlink, since its assets lie beside the name. */
static int find_source(const char *given, char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL, *folder = NULL;
	struct stat status;

	TRY(path_stat(given, &status, err));
	TRY(path_absolute(given, &absolute, err));
	if (path_is_url(absolute))
		return snprintf(path, PATH_MAX, "%s", absolute) < PATH_MAX ?
			       0 :
			       error_set(err, ENAMETOOLONG, "%s: the path is too long", absolute);
	folder = strdup(absolute);
	if (folder && !S_ISDIR(status.st_mode))
		path_to_parent(folder);
	if (!folder || !realpath(folder, path))
		return error_set(err, errno, "%s: %m", given);
	if (S_ISDIR(status.st_mode))
		return 0;
	return path_under(path, path, basename(absolute), err);
}

int config_set_paths(struct mount_config *config, const char *source, const char *mountpoint,
		     struct ckptfs_error *err)
{
	char *assets = config->options->assets;

	if (assets) {
		TRY(path_absolute(assets, &config->options->assets, err));
		free(assets);
		assets = config->options->assets;
	}
	TRY(mountpoint_find(mountpoint, config->mountpoint, err));
	TRY(find_source(source, config->source, err));
	if (path_is_within(config->source, config->mountpoint) ||
	    (assets && path_is_within(assets, config->mountpoint)))
		return error_set(
			err, EINVAL,
			"%s: a mount there would hide the files that it is to show; choose another folder",
			mountpoint);
	return 0;
}
