/*
 * The chain of AWS's own tools: the environment, the profile's role, web identity, the profile's
 * keys or process, the container's role, and the instance's. With none, requests go unsigned.
 */
#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "store/net/aws.h"
#include "store/net/settings.h"
#include "store/net/text.h"
#include "store/net/xml.h"

#define MAX_ROLES 8
#define MAX_OUTPUT (64 * KIB)
#define CONTAINER_HOST "http://169.254.170.2"
#define INSTANCE_HOST "http://169.254.169.254"

#define SET_TEXT(array, text) ((size_t)snprintf(array, sizeof(array), "%s", text) < sizeof(array))

static int set_keys(struct aws_credentials *out, const char *key, const char *secret,
		    const char *token, struct ckptfs_error *err)
{
	if (!key || !*key || !secret || !*secret)
		return error_set(err, EACCES, "the access key or its secret is missing");
	if (!SET_TEXT(out->key, key) || !SET_TEXT(out->secret, secret) ||
	    !SET_TEXT(out->token, token ?: ""))
		return error_set(err, EACCES, "a key or token is too long");
	out->expires = 0;
	return 0;
}

static const char *member(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

int aws_parse_credentials(const struct buf *text, struct aws_credentials *out,
			  struct ckptfs_error *err)
{
	json_auto_t *json = json_loadb(text->data ?: "", text->len, 0, NULL);
	CLEANUP(xml_free) struct xml xml = { 0 };

	if (json)
		TRY(set_keys(out, member(json, "AccessKeyId"), member(json, "SecretAccessKey"),
			     member(json, "SessionToken") ?: member(json, "Token"), err));
	else if (xml_parse(&xml, text) == 0)
		TRY(set_keys(out, xml_text(&xml, "AccessKeyId"), xml_text(&xml, "SecretAccessKey"),
			     xml_text(&xml, "SessionToken"), err));
	else
		return error_set(err, EACCES, "the answer holds no credentials");
	out->expires = parse_iso_time(member(json, "Expiration") ?: xml_text(&xml, "Expiration"));
	return 0;
}

/* The shell would go back to the real user, who is root while a mount is set up for `run_as`. */
static void become(const char *command, int output)
{
	sigset_t none;

	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	if (!syscall(SYS_setresgid, getegid(), getegid(), getegid()) &&
	    !syscall(SYS_setresuid, geteuid(), geteuid(), geteuid()) &&
	    dup2(output, STDOUT_FILENO) >= 0)
		execl("/bin/sh", "sh", "-c", command, NULL);
	_exit(127);
}

static int from_process(const char *command, struct aws_credentials *out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };
	int ends[2], status = 0;
	char part[4096];
	ssize_t got;
	pid_t child;

	if (pipe2(ends, O_CLOEXEC))
		return error_set(err, errno, "credential_process: %m");
	child = fork();
	if (!child)
		become(command, ends[1]);
	close(ends[1]);
	while (text.len < MAX_OUTPUT &&
	       (got = TEMP_FAILURE_RETRY(read(ends[0], part, sizeof(part)))) > 0)
		buf_add(&text, part, (size_t)got);
	close(ends[0]);
	if (child > 0)
		(void)TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
	if (child < 0 || status)
		return error_set(err, EACCES, "credential_process failed with status %d",
				 WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
	return error_prefix(err, aws_parse_credentials(&text, out, err), "credential_process");
}

/* A request to a service that hands out credentials. */
struct call {
	const char *base, *path;
	const char *header, *value; /* a secret, if there is a `value` */
	const struct aws_profiles *profiles;
	const struct aws_credentials *signer;
};

static int prepare_call(struct http_request *request, struct ckptfs_error *err)
{
	const struct call *call = request->arg;
	const char *ca_file = aws_setting(call->profiles, "AWS_CA_BUNDLE", "ca_bundle");
	const char *region = aws_region(call->profiles);

	if (call->base)
		buf_puts(&request->url, call->base);
	else
		aws_add_endpoint(call->profiles, "sts", region, &request->url);
	buf_puts(&request->url, call->path);
	if (ca_file)
		add_expanded(&request->ca_file, ca_file);
	if (call->value)
		http_add_header(&request->secrets, call->header, call->value);
	return call->signer ? aws_sign(request, call->signer, "sts", region, time(NULL), err) : 0;
}

/* STS may quote the token in its message, so only the code is shown. */
static int judge_sts(struct http_request *request, struct ckptfs_error *err)
{
	CLEANUP(xml_free) struct xml xml = { 0 };
	const char *code = xml_parse(&xml, &request->reply.body) ? "" : xml_text(&xml, "Code");
	int rc = http_refusal(request, code, err);

	return !strcmp(code, "Throttling") || !strcmp(code, "IDPCommunicationError") ? HTTP_AGAIN :
										       rc;
}

static void add_field(struct buf *form, const char *name, const char *value)
{
	if (value) {
		buf_printf(form, "&%s=", name);
		url_encode(form, value, "");
	}
}

/* With the token in `token_file`, or else signed by the credentials in `out`. */
static int assume_role(const struct aws_profiles *profiles, const char *profile, const char *role,
		       const char *token_file, struct aws_credentials *out,
		       struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf form = { 0 }, token = { 0 };
	struct call call = { .path = "/", .profiles = profiles, .signer = token_file ? NULL : out };
	CLEANUP(http_request_free)
	struct http_request request = {
		.name = role,
		.prepare = prepare_call,
		.judge = judge_sts,
		.arg = &call,
		.method = "POST",
		.extra = "Content-Type: application/x-www-form-urlencoded\n"
	};

	if (!role)
		return error_set(err, EACCES, "a web identity needs AWS_ROLE_ARN");
	if (token_file)
		TRY(read_setting_file(token_file, &token, err));
	buf_printf(&form, "Version=2011-06-15&Action=AssumeRole%s",
		   token_file ? "WithWebIdentity" : "");
	add_field(&form, "RoleArn", role);
	add_field(&form, "RoleSessionName",
		  setting("AWS_ROLE_SESSION_NAME")			    ?:
			  aws_value(profiles, profile, "role_session_name") ?:
									      "ckptfs");
	add_field(&form, "WebIdentityToken", token.data);
	add_field(&form, "DurationSeconds", aws_value(profiles, profile, "duration_seconds"));
	add_field(&form, "ExternalId",
		  token_file ? NULL : aws_value(profiles, profile, "external_id"));
	TRY(buf_check(&form, err));
	request.body = form.data;
	request.body_size = form.len;
	TRY(http_run(&request, 1, err));
	return error_prefix(err, aws_parse_credentials(&request.reply.body, out, err), "%s", role);
}

static int ask_nearby(const char *name, const char *method, const struct call *call, unsigned tries,
		      struct buf *answer, struct ckptfs_error *err)
{
	CLEANUP(http_request_free)
	struct http_request request = { .name = name,
					.prepare = prepare_call,
					.arg = call,
					.method = method,
					.is_nearby = true,
					.max_tries = tries };
	int rc = http_run(&request, 1, err);

	answer->len = 0;
	buf_puts(answer, rc < 0 ? "" : request.reply.body.data ?: "");
	return rc < 0 ? rc : buf_check(answer, err);
}

/* The token travels in the clear, so only to this machine or to the container's agent. */
static bool is_safe_container(const char *url)
{
	static const char *const hosts[] = { "http://localhost",      "http://127.0.0.1",
					     "http://[::1]",	      CONTAINER_HOST,
					     "http://169.254.170.23", "http://[fd00:ec2::23]" };

	for (size_t i = 0; i < COUNT_OF(hosts); i++) {
		size_t len = strlen(hosts[i]);

		if (!strncmp(url, hosts[i], len) &&
		    len + (url[len] == ':' ? 1 + strspn(url + len + 1, "0123456789") : 0) ==
			    url_origin_len(url))
			return true;
	}
	return !strncmp(url, "https://", 8);
}

static bool is_in_container(void)
{
	return setting("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") ||
	       setting("AWS_CONTAINER_CREDENTIALS_FULL_URI");
}

static int from_container(const struct aws_profiles *profiles, struct aws_credentials *out,
			  struct ckptfs_error *err)
{
	const char *relative = setting("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
	const char *token_file = setting("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
	CLEANUP(buf_free) struct buf url = { 0 }, token = { 0 }, answer = { 0 };

	buf_printf(&url, "%s%s", relative ? CONTAINER_HOST : "",
		   relative						 ?:
			   setting("AWS_CONTAINER_CREDENTIALS_FULL_URI") ?:
									   "");
	TRY(buf_check(&url, err));
	if (!is_safe_container(url.data))
		return error_set(err, EACCES,
				 "AWS_CONTAINER_CREDENTIALS_FULL_URI must use HTTPS, or name this "
				 "machine or the container's agent");
	if (token_file)
		TRY(read_setting_file(token_file, &token, err));
	TRY(ask_nearby("the container's agent", NULL,
		       &(struct call){ url.data, "", "Authorization",
				       token.data ?: setting("AWS_CONTAINER_AUTHORIZATION_TOKEN"),
				       profiles, NULL },
		       4, &answer, err));
	return aws_parse_credentials(&answer, out, err);
}

/* Leaves `out` empty where there is no instance, or it has no role. */
static int from_instance(const struct aws_profiles *profiles, struct aws_credentials *out,
			 struct ckptfs_error *err)
{
	static const char name[] = "the instance's metadata service";
	const char *given =
		aws_setting(profiles, "AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint") ?:
			INSTANCE_HOST;
	AUTO_FREE char *base = strndup(given, url_origin_len(given));
	CLEANUP(buf_free) struct buf token = { 0 }, path = { 0 }, answer = { 0 };
	struct call call = {
		base, "/latest/api/token", "X-aws-ec2-metadata-token-ttl-seconds", "300", profiles,
		NULL
	};
	int rc;

	if (setting_is_on("AWS_EC2_METADATA_DISABLED"))
		return 0;
	if (!base)
		return error_no_memory(err);
	/* Without a token, the first version of the service may still answer. */
	rc = ask_nearby(name, "PUT", &call, 2, &token, err);
	call.header = "X-aws-ec2-metadata-token";
	call.value = rc < 0 ? NULL : token.data;
	call.path = "/latest/meta-data/iam/security-credentials/";
	rc = ask_nearby(name, NULL, &call, rc < 0 ? 1 : 4, &answer, err);
	if (rc < 0)
		return rc == -ECANCELED || (call.value && rc != -ENOENT) ? rc : 0;
	answer.data[strcspn(answer.data, "\r\n")] = '\0';
	buf_puts(&path, call.path);
	url_encode(&path, answer.data, "+=,@");
	TRY(buf_check(&path, err));
	call.path = path.data;
	TRY(ask_nearby(name, NULL, &call, 4, &answer, err));
	return aws_parse_credentials(&answer, out, err);
}

static int from_environment(struct aws_credentials *out, struct ckptfs_error *err)
{
	return set_keys(out, setting("AWS_ACCESS_KEY_ID"), setting("AWS_SECRET_ACCESS_KEY"),
			setting("AWS_SESSION_TOKEN"), err);
}

/* Leaves `out` empty if the profile has neither keys nor a process. */
static int from_keys(const struct aws_profiles *profiles, const char *profile,
		     struct aws_credentials *out, struct ckptfs_error *err)
{
	const char *key = aws_value(profiles, profile, "aws_access_key_id");
	const char *command = aws_value(profiles, profile, "credential_process");

	if (key)
		return set_keys(out, key, aws_value(profiles, profile, "aws_secret_access_key"),
				aws_value(profiles, profile, "aws_session_token"), err);
	if (command)
		return from_process(command, out, err);
	if (aws_value(profiles, profile, "sso_account_id"))
		return error_set(err, EACCES,
				 "it signs in by SSO; use a profile with 'credential_process = aws "
				 "configure export-credentials --profile %s'",
				 profile);
	return 0;
}

// NOLINTNEXTLINE(misc-no-recursion): at most MAX_ROLES deep
static int from_profile(const struct aws_profiles *profiles, const char *profile, unsigned depth,
			struct aws_credentials *out, struct ckptfs_error *err)
{
	const char *role = aws_value(profiles, profile, "role_arn");
	const char *token_file = aws_value(profiles, profile, "web_identity_token_file");
	const char *source = aws_value(profiles, profile, "source_profile");
	const char *kind = aws_value(profiles, profile, "credential_source") ?: "";

	if (!role || (depth && aws_value(profiles, profile, "aws_access_key_id")))
		return from_keys(profiles, profile, out, err);
	if (token_file)
		return assume_role(profiles, profile, role, token_file, out, err);
	if (source && depth < MAX_ROLES)
		TRY(from_profile(profiles, source, depth + 1, out, err));
	else if (!strcasecmp(kind, "Environment"))
		TRY(from_environment(out, err));
	else if (!strcasecmp(kind, "EcsContainer"))
		TRY(from_container(profiles, out, err));
	else if (!strcasecmp(kind, "Ec2InstanceMetadata"))
		TRY(from_instance(profiles, out, err));
	if (!*out->key)
		return error_set(err, EACCES, "nothing gives the credentials to assume %s", role);
	return assume_role(profiles, profile, role, NULL, out, err);
}

int aws_environment_credentials(struct aws_credentials *out, struct ckptfs_error *err)
{
	if (!setting("AWS_ACCESS_KEY_ID"))
		return 0;
	(void)SET_TEXT(out->origin, "the environment");
	return error_prefix(err, from_environment(out, err), "AWS_ACCESS_KEY_ID") ?: 1;
}

int aws_ask_providers(const struct aws_profiles *profiles, struct aws_credentials *out,
		      struct ckptfs_error *err)
{
	const char *token_file = setting("AWS_WEB_IDENTITY_TOKEN_FILE"),
		   *profile = profiles->chosen;

	if (token_file && !aws_value(profiles, profile, "source_profile") &&
	    !aws_value(profiles, profile, "credential_source")) {
		(void)SET_TEXT(out->origin, "the web identity");
		return assume_role(profiles, profile,
				   aws_setting(profiles, "AWS_ROLE_ARN", "role_arn"), token_file,
				   out, err);
	}
	snprintf(out->origin, sizeof(out->origin), "the profile '%.60s'", profile);
	TRY(from_profile(profiles, profile, 0, out, err));
	if (*out->key)
		return 0;
	(void)SET_TEXT(out->origin,
		       is_in_container() ? "the container's role" : "the instance's role");
	return (is_in_container() ? from_container : from_instance)(profiles, out, err);
}
