/* ~/.aws/config and ~/.aws/credentials, and the environment that overrules them. */
#include <ctype.h>

#include "store/net/aws.h"
#include "store/net/settings.h"

static int read_if_present(const char *path, struct buf *text, struct ckptfs_error *err)
{
	int rc = read_setting_file(path, text, err);

	/* After run_as, the home may be another user's. */
	return rc == -ENOENT || rc == -ENOTDIR || rc == -EACCES ? buf_check(text, err) : rc;
}

int aws_profiles_read(struct aws_profiles *profiles, struct ckptfs_error *err)
{
	const char *chosen = setting("AWS_PROFILE") ?: setting("AWS_DEFAULT_PROFILE");

	profiles->chosen = chosen ?: "default";
	profiles->values = calloc(1, sizeof(*profiles->values));
	if (!profiles->values)
		return error_no_memory(err);
	TRY(read_if_present(setting("AWS_CONFIG_FILE") ?: "~/.aws/config", &profiles->config, err));
	TRY(read_if_present(setting("AWS_SHARED_CREDENTIALS_FILE") ?: "~/.aws/credentials",
			    &profiles->credentials, err));
	if (chosen && strcmp(chosen, "default") != 0 && !aws_value(profiles, chosen, NULL))
		return error_set(err, EINVAL, "the AWS profile '%s' was not found", chosen);
	return 0;
}

void aws_profiles_free(struct aws_profiles *profiles)
{
	buf_free(&profiles->config);
	buf_free(&profiles->credentials);
	if (profiles->values)
		arena_free(profiles->values);
	free(profiles->values);
}

struct piece {
	const char *at, *end;
};

static struct piece trim(const char *at, const char *end, const char *also)
{
	while (at < end && (isspace((unsigned char)*at) || strchr(also, *at)))
		at++;
	while (at < end && (isspace((unsigned char)end[-1]) || strchr(also, end[-1])))
		end--;
	return (struct piece){ at, end };
}

static bool piece_is(struct piece piece, const char *text,
		     int (*compare)(const char *, const char *, size_t))
{
	return (size_t)(piece.end - piece.at) == strlen(text) &&
	       !compare(piece.at, text, strlen(text));
}

/* A section is "[KIND NAME]". The default profile's, and those of `credentials`, have no kind. */
static bool begins_section(struct piece line, const char *kind, const char *name)
{
	struct piece title = trim(
		line.at + 1, memchr(line.at, ']', (size_t)(line.end - line.at)) ?: line.end, "");

	if (*kind && !strncmp(title.at, kind, strlen(kind)))
		title.at = MIN(title.at + strlen(kind), title.end);
	else if (*kind && strcmp(name, "default") != 0)
		return false;
	return piece_is(trim(title.at, title.end, "\"'"), name, strncmp);
}

/* An indented line belongs to the key above it that has no value, and is found as "OUTER.KEY". */
static const char *find(const struct aws_profiles *profiles, const struct buf *text,
			const char *kind, const char *section, const char *key)
{
	const char *dot = key ? strchr(key, '.') : NULL, *found = NULL;
	struct piece outer = { 0 };
	size_t outer_indent = 0;
	bool inside = false;

	for (const char *at = text->data ?: "", *end; *at; at = end + !!*end) {
		struct piece line = trim(at, end = strchrnul(at, '\n'), ""), name, value;
		const char *equals = line.at + strcspn(line.at, "=:\n");
		size_t indent = (size_t)(line.at - at);

		if (line.at < line.end && *line.at == '[') {
			inside = begins_section(line, kind, section);
			outer.at = NULL;
		}
		if (inside && !key)
			return "";
		if (!inside || equals >= line.end || strchr("#;", *line.at))
			continue;
		name = trim(line.at, equals, "");
		value = trim(equals + 1, line.end, "");
		if (indent <= outer_indent)
			outer.at = NULL;
		if (value.at == value.end && !outer.at) {
			outer = name;
			outer_indent = indent;
		} else if (!dot == !outer.at && piece_is(name, dot ? dot + 1 : key, strncasecmp) &&
			   (!dot || (outer.end - outer.at == dot - key &&
				     !strncmp(outer.at, key, (size_t)(dot - key))))) {
			found = arena_copy(profiles->values, value.at,
					   (size_t)(value.end - value.at));
		}
	}
	return found;
}

const char *aws_value(const struct aws_profiles *profiles, const char *profile, const char *key)
{
	return find(profiles, &profiles->credentials, "", profile, key) ?:
		       find(profiles, &profiles->config, "profile ", profile, key);
}

const char *aws_setting(const struct aws_profiles *profiles, const char *variable, const char *key)
{
	return setting(variable) ?: aws_value(profiles, profiles->chosen, key);
}

const char *aws_region(const struct aws_profiles *profiles)
{
	return setting("AWS_REGION")					     ?:
		       aws_setting(profiles, "AWS_DEFAULT_REGION", "region") ?:
									       "us-east-1";
}

bool aws_add_endpoint(const struct aws_profiles *profiles, const char *service, const char *region,
		      struct buf *url)
{
	const char *services = aws_value(profiles, profiles->chosen, "services");
	bool is_s3 = !strcmp(service, "s3");
	const char *given = setting(is_s3 ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS") ?:
				    setting("AWS_ENDPOINT_URL");
	size_t len;

	if (!given && services)
		given = find(profiles, &profiles->config, "services ", services,
			     is_s3 ? "s3.endpoint_url" : "sts.endpoint_url");
	given = given ?: aws_value(profiles, profiles->chosen, "endpoint_url");
	if (!given) {
		buf_printf(url, "https://%s.%s.amazonaws.com%s", service, region,
			   strncmp(region, "cn-", 3) ? "" : ".cn");
		return false;
	}
	for (len = strlen(given); len && given[len - 1] == '/';)
		len--;
	buf_add(url, given, len);
	return true;
}
