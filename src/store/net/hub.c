#include "store/net/hub.h"

#include <jansson.h>
#include <stdio.h>
#include <xxhash.h>

#include "store/folder.h"
#include "store/local.h"
#include "store/look.h"
#include "store/net/memo.h"
#include "store/net/remote.h"
#include "store/net/settings.h"

#define PREFIX "hf://"
#define COMMIT_LEN 40
#define NAME "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

struct address {
	char repo[256], revision[256]; /* the revision as a URL spells it */
	const char *rest;	       /* empty, or from its slash on */
};

/* A revision's slashes are written %2F, except in the hub's own refs/pr/N and refs/convert/X. */
static bool parse(const char *path, struct address *out)
{
	const char *repo = path + strlen(PREFIX), *at = repo + strspn(repo, NAME), *revision;
	const char *ref = NULL;

	*out = (struct address){ .revision = "main", .rest = at };
	if (at > repo && *at == '/' && at[1] && at[1] != '.')
		at += 1 + strspn(at + 1, NAME);
	if (at == repo || *repo == '.' || at - repo >= (int)sizeof(out->repo) || !strchr("@/", *at))
		return false;
	memcpy(out->repo, repo, (size_t)(at - repo));
	out->rest = at;
	if (*at != '@')
		return true;
	revision = ++at;
	if (!strncmp(at, "refs/pr/", 8) || !strncmp(at, "refs/convert/", 13))
		at = ref = strchr(at + 5, '/') + 1;
	out->rest = at += strspn(at, NAME "%+");
	if (ref)
		snprintf(out->revision, sizeof(out->revision), "refs%%2F%.*s%%2F%.*s",
			 (int)(ref - revision - 6), revision + 5, (int)(at - ref), ref);
	else
		snprintf(out->revision, sizeof(out->revision), "%.*s", (int)(at - revision),
			 revision);
	return at > revision && *revision != '.' && strchr("/", *at);
}

static int clean(char *path, struct ckptfs_error *err)
{
	struct address address;
	size_t len = strlen(path);

	if (!parse(path, &address) || strstr(address.rest, "/../") ||
	    !strcmp(path + len - 3, "/.."))
		return error_set(err, EINVAL, "a hub URL is hf://ORG/NAME[@REVISION][/PATH]");
	return 0;
}

static size_t top_len(const char *path)
{
	struct address address;

	parse(path, &address);
	return (size_t)(address.rest - path);
}

static bool is_commit(const char *text)
{
	return text && strlen(text) == COMMIT_LEN && !text[strspn(text, "0123456789abcdef")];
}

/* ---- What huggingface_hub keeps on this machine ---- */

static void add_home(struct buf *out)
{
	add_expanded(out, setting("HF_HOME") ?: setting("XDG_CACHE_HOME") ?: "~/.cache");
	buf_puts(out, setting("HF_HOME") ? "" : "/huggingface");
}

static void add_cached_repo(struct buf *out, const struct address *address)
{
	const char *cache = setting("HF_HUB_CACHE") ?: setting("HUGGINGFACE_HUB_CACHE");
	const char *name = strchrnul(address->repo, '/');

	if (cache)
		add_expanded(out, cache);
	else
		add_home(out);
	buf_printf(out, "%s/models--%.*s%s%s", cache ? "" : "/hub", (int)(name - address->repo),
		   address->repo, *name ? "--" : "", name + !!*name);
}

static char *cached_path(const struct address *address, const char *commit)
{
	CLEANUP(buf_free) struct buf path = { 0 };

	add_cached_repo(&path, address);
	buf_printf(&path, "/snapshots/%s%s", commit, address->rest);
	return path.failed ? NULL : TAKE(path.data);
}

static char *hub_place(const char *path)
{
	struct address address;

	parse(path, &address);
	return cached_path(&address, address.revision);
}

static int pin_offline(const char *path, struct address *address, char **out,
		       struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf ref = { 0 }, commit = { 0 };
	AUTO_FREE char *cached = NULL;

	url_decode(address->revision, false);
	add_cached_repo(&ref, address);
	buf_printf(&ref, "/refs/%s", address->revision);
	TRY(buf_check(&ref, err));
	if (is_commit(address->revision))
		buf_puts(&commit, address->revision);
	else
		read_setting_file(ref.data, &commit, NULL);
	cached = is_commit(commit.data) ? cached_path(address, commit.data) : NULL;
	if (cached && !access(cached, F_OK))
		return backend_local.pin(cached, out, err);
	return error_set(err, ENOENT, "%s: HF_HUB_OFFLINE is set, and it is not in the hub's cache",
			 path);
}

static void read_token(struct buf *token)
{
	const char *given = setting("HF_TOKEN") ?: setting("HUGGING_FACE_HUB_TOKEN");
	CLEANUP(buf_free) struct buf path = { 0 };

	add_home(&path);
	buf_puts(&path, "/token");
	if (given)
		buf_add(token, given, strcspn(given, " \r\n"));
	else if (read_setting_file(setting("HF_TOKEN_PATH") ?: path.data ?: "", token, NULL) < 0)
		token->len = 0;
}

/* ---- Requests ---- */

/* With a `query`, it is for that part of the API, and else for the file's bytes. */
static int prepare(struct http_request *request, struct ckptfs_error *err)
{
	const char *endpoint = setting("HF_ENDPOINT") ?: "https://huggingface.co";
	CLEANUP(buf_free) struct buf token = { 0 }, bearer = { 0 };
	struct address address;

	parse(request->name, &address);
	buf_add(&request->url, endpoint,
		strlen(endpoint) - (endpoint[strlen(endpoint) - 1] == '/'));
	buf_printf(&request->url, "%s/%s/%s/%s", request->query ? "/api/models" : "", address.repo,
		   request->query ?: "resolve", address.revision);
	url_encode(&request->url, address.rest, "/");
	if (!setting_is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
		read_token(&token);
	if (!token.len)
		return buf_check(&token, err);
	buf_printf(&bearer, "Bearer %s", token.data);
	TRY(buf_check(&bearer, err));
	http_add_header(&request->secrets, "Authorization", bearer.data);
	return 0;
}

static int judge(struct http_request *request, struct ckptfs_error *err)
{
	const char *code = http_reply_header(&request->reply, "X-Error-Code");
	const char *advice = request->secrets.len ? "the token gives no access to it" :
						    "set HF_TOKEN, or run 'hf auth login'";

	if (!strcmp(code, "GatedRepo"))
		return error_set(err, EACCES,
				 "%s: the model is gated: accept its terms on the hub; %s",
				 request->name, advice);
	/* The hub tells nobody whether a private model exists. */
	if (!strcmp(code, "RepoNotFound") ||
	    (request->reply.status == 401 && !request->secrets.len))
		return error_set(err, ENOENT, "%s: the hub has no such model; if it is private, %s",
				 request->name, advice);
	if (!strcmp(code, "RevisionNotFound"))
		return error_set(err, ENOENT, "%s: the model has no such revision", request->name);
	if (request->reply.status == 401)
		return http_refusal(request, "the hub does not accept the token", err);
	return http_judge(request, err);
}

static int find_commit(const char *top, char *commit, struct ckptfs_error *err)
{
	CLEANUP(http_request_free) struct http_request request = service_request(&service_hub, top);
	json_auto_t *json = NULL;
	const char *sha;

	if (memo_get(MEMO_FACTS, "commit", top, look_horizon(), commit, COMMIT_LEN))
		return 0;
	request.query = "revision";
	TRY(http_run(&request, 1, err));
	json = json_loadb(request.reply.body.data ?: "", request.reply.body.len, 0, NULL);
	sha = json_string_value(json_object_get(json, "sha"));
	if (!is_commit(sha))
		return error_set(err, EPROTO, "%s: the hub's answer names no commit", top);
	memo_put(MEMO_FACTS, "commit", top, memcpy(commit, sha, COMMIT_LEN), COMMIT_LEN);
	return 0;
}

static int pin(const char *path, char **out, struct ckptfs_error *err)
{
	AUTO_FREE char *top = strndup(path, top_len(path));
	struct address address;

	parse(path, &address);
	if (!top)
		return error_no_memory(err);
	if (setting_is_on("HF_HUB_OFFLINE") || setting_is_on("TRANSFORMERS_OFFLINE"))
		return pin_offline(path, &address, out, err);
	if (!is_commit(address.revision))
		TRY(find_commit(top, address.revision, err));
	if (asprintf(out, PREFIX "%s@%.40s%s", address.repo, address.revision, address.rest) >= 0)
		return 0;
	*out = NULL;
	return error_no_memory(err);
}

int hub_parse_page(const struct http_reply *reply, struct buf *next, struct objects *found,
		   struct ckptfs_error *err)
{
	json_auto_t *json = json_loadb(reply->body.data ?: "", reply->body.len, 0, NULL);
	const char *link = http_reply_header(reply, "Link"), *end = strstr(link, ">; rel=\"next\"");
	const char *begin = end ? memrchr(link, '<', (size_t)(end - link)) : NULL;

	if (!json_is_array(json))
		return error_set(err, EPROTO, "the hub's answer is not a listing");
	for (size_t i = 0; i < json_array_size(json); i++) {
		const char *type, *path, *oid = "";
		struct object object = { .kind = OBJECT_FOLDER };
		json_int_t size = 0;

		if (json_unpack(json_array_get(json, i), "{ss ss s?I s?s}", "type", &type, "path",
				&path, "size", &size, "oid", &oid) ||
		    size < 0)
			return error_set(err, EPROTO,
					 "the hub lists an entry without a type or path");
		if (!strcmp(type, "file"))
			object = (struct object){ .kind = OBJECT_FILE,
						  .size = (uint64_t)size,
						  .version = XXH3_64bits(oid, strlen(oid)) | 1 };
		TRY(objects_add(found, basename(path), &object, err));
	}
	next->len = 0;
	if (begin)
		buf_add(next, begin + 1, (size_t)(end - begin - 1));
	return 0;
}

static int list_page(const char *folder, struct buf *next, struct objects *found,
		     struct ckptfs_error *err)
{
	CLEANUP(http_request_free)
	struct http_request request = service_request(&service_hub, folder);

	request.query = "tree";
	buf_add(&request.location, next->data ?: "", next->len);
	TRY(http_run(&request, 1, err));
	return error_prefix(err, hub_parse_page(&request.reply, next, found, err), "%s", folder);
}

static const struct backend cached = { DESCRIPTOR_CALLS, .place = hub_place };

const struct service service_hub = {
	.backend = { REMOTE_CALLS, .scheme = "hf", .is_immutable = true, .clean = clean, .pin = pin,
		     .top_len = top_len },
	.prepare = prepare,
	.judge = judge,
	.list_page = list_page,
	.follows = true,
	.copies = &cached,
};
