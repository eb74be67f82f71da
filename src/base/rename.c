#include "base/rename.h"

#include <ctype.h>

#define MAX_GROUPS 10

/* The C library takes another syntax's \d for a plain d, and a reference can take it for ever. */
static int check_escapes(const char *pattern, struct ckptfs_error *err)
{
	for (const char *at = pattern; (at = strchr(at, '\\')) && at[1]; at += 2)
		if (isalnum((unsigned char)at[1]) && !strchr("wWsSbB", at[1]))
			return error_set(err, EINVAL,
					 "rename: '%s' has \\%c, which a POSIX pattern lacks; "
					 "[0-9] is a digit",
					 pattern, at[1]);
	return 0;
}

static int check_references(const struct rename *rename, struct ckptfs_error *err)
{
	for (const char *at = rename->replacement; (at = strchr(at, '\\')); at += 2)
		if (at[1] != '\\' && (!isdigit((unsigned char)at[1]) ||
				      (size_t)(at[1] - '0') > rename->pattern.re_nsub))
			return error_set(
				err, EINVAL,
				"rename: in '%s', \\%.1s is not one of the pattern's groups",
				rename->replacement, at + 1);
	return 0;
}

int rename_parse(struct rename *rename, const char *text, struct ckptfs_error *err)
{
	const char *equals = strchr(text, '=');
	AUTO_FREE char *pattern = equals ? strndup(text, (size_t)(equals - text)) : NULL;
	char cause[128];
	int fault;

	if (!equals || equals == text)
		return error_set(err, EINVAL, "rename: '%s' is not PATTERN=REPLACEMENT", text);
	if (!pattern)
		return error_no_memory(err);
	TRY(check_escapes(pattern, err));
	fault = regcomp(&rename->pattern, pattern, REG_EXTENDED);
	if (fault) {
		regerror(fault, &rename->pattern, cause, sizeof(cause));
		return error_set(err, fault == REG_ESPACE ? ENOMEM : EINVAL, "rename: '%s': %s",
				 pattern, cause);
	}
	rename->replacement = equals + 1;
	return check_references(rename, err);
}

void rename_free(struct rename *rename)
{
	if (TAKE(rename->replacement))
		regfree(&rename->pattern);
}

static void add_replacement(const char *at, const char *name, const regmatch_t *groups,
			    struct buf *out)
{
	for (; *at; at++) {
		if (*at != '\\' || *++at == '\\')
			buf_add(out, at, 1);
		else if (groups[*at - '0'].rm_so >= 0)
			buf_add(out, name + groups[*at - '0'].rm_so,
				(size_t)(groups[*at - '0'].rm_eo - groups[*at - '0'].rm_so));
	}
}

bool rename_apply(const struct rename *rename, const char *name, size_t len, struct buf *out)
{
	regoff_t copied = 0;
	bool matched = false;

	for (regoff_t at = 0; (size_t)at <= len;) {
		regmatch_t groups[MAX_GROUPS] = { { at, (regoff_t)len } };
		int fault = regexec(&rename->pattern, name, MAX_GROUPS, groups,
				    REG_STARTEND | (at ? REG_NOTBOL : 0));

		out->failed |= fault && fault != REG_NOMATCH;
		if (fault)
			break;
		/* As in sed, nothing is matched again right after a match. */
		if (!matched || groups[0].rm_eo > copied) {
			buf_add(out, name + copied, (size_t)(groups[0].rm_so - copied));
			add_replacement(rename->replacement, name, groups, out);
			copied = groups[0].rm_eo;
		}
		matched = true;
		at = groups[0].rm_eo + (groups[0].rm_eo == groups[0].rm_so);
	}
	if (matched)
		buf_add(out, name + copied, len - (size_t)copied);
	return matched;
}
