/* The URLs that requests would go to. Nothing here connects. */
#include <stdio.h>

#include "store/net/libraries.h"
#include "store/net/service.h"
#include "store/path.h"
#include "unit.h"

static const struct {
	const char *path, *variable, *value, *config, *url;
} cases[] = {
	{ "s3://bucket/a b+é", .url = "https://bucket.s3.us-east-1.amazonaws.com/a%20b%2B%C3%A9" },
	{ "S3:/bucket/m/", "AWS_REGION", "eu-west-1",
	  .url = "https://bucket.s3.eu-west-1.amazonaws.com/m" },
	{ "s3://my.bucket/m", .config = "[default]\nregion = cn-north-1",
	  .url = "https://s3.cn-north-1.amazonaws.com.cn/my.bucket/m" },
	{ "s3://bucket/m", "AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9/base/",
	  .url = "http://127.0.0.1:9/base/bucket/m" },
	{ "s3://bucket/m", "AWS_PROFILE", "my work",
	  "[profile \"my work\"]\ns3 =\n  endpoint_url = no\n  addressing_style = virtual\n"
	  "endpoint_url = https://store.invalid\n[default]\nendpoint_url = no",
	  "https://bucket.store.invalid/m" },
	{ "s3://bucket/m",
	  .config = "[default]\nservices = mine\n[services mine]\nsts =\n endpoint_url = no\n"
		    "s3 =\n endpoint_url = https://store.invalid",
	  .url = "https://store.invalid/bucket/m" },
	{ "hf://org/name/a b", .url = "https://huggingface.co/org/name/resolve/main/a%20b" },
	{ "hf://name@refs/pr/3/a", "HF_ENDPOINT", "https://hub.invalid/",
	  .url = "https://hub.invalid/name/resolve/refs%2Fpr%2F3/a" },
	{ "https://me:pass@web.invalid/a b%2F/?sig=1#part",
	  .url = "https://web.invalid/a%20b%2F?sig=1" },
};

START_TEST(a_path_and_the_settings_give_the_url)
{
	AUTO_FREE char *config = unit_temp_path("config"), *path = NULL;
	FILE *file = fopen(config, "we");
	struct http_request request;
	struct ckptfs_error err;

	ck_assert_ptr_nonnull(file);
	fputs(cases[_i].config ?: "", file);
	fclose(file);
	clearenv();
	setenv("AWS_EC2_METADATA_DISABLED", "true", 1);
	setenv("HOME", config, 1);
	setenv("AWS_CONFIG_FILE", config, 1);
	if (cases[_i].variable)
		setenv(cases[_i].variable, cases[_i].value, 1);
	assert_ok(libraries_load("", &err));
	assert_ok(path_clean(cases[_i].path, &path, &err));
	request = service_request(service_of(backend_of(path)), path);
	assert_ok(request.prepare(&request, &err));
	ck_assert_str_eq(request.url.data, cases[_i].url);
	http_request_free(&request);
}
END_TEST

START_TEST(a_parent_stays_in_its_bucket_host_or_model)
{
	static const char *const tops[] = { "", "s3://bucket", "https://web.invalid:8",
					    "hf://org/name@main" };

	for (size_t i = 0; i < COUNT_OF(tops); i++) {
		char path[64];

		snprintf(path, sizeof(path), "%s/a/b/", tops[i]);
		ck_assert(path_to_parent(path) && path_to_parent(path) && !path_to_parent(path));
		ck_assert_str_eq(path, i ? tops[i] : "/");
	}
}
END_TEST

UNIT_SUITE(remote)
{
	tcase_add_loop_test(tests, a_path_and_the_settings_give_the_url, 0, COUNT_OF(cases));
	tcase_add_test(tests, a_parent_stays_in_its_bucket_host_or_model);
}
