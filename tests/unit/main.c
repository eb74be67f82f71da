#include <ftw.h>
#include <stdio.h>

#include "unit.h"

static SRunner *runner;
static char folder[] = "unit-tmp-XXXXXX"; /* in the build folder: /tmp may refuse O_DIRECT */

void unit_register(const char *name, void (*add)(TCase *tests))
{
	Suite *suite = suite_create(name);
	TCase *tests = tcase_create(name);

	tcase_set_timeout(tests, 300);
	add(tests);
	suite_add_tcase(suite, tests);
	if (!runner)
		runner = srunner_create(NULL);
	srunner_add_suite(runner, suite);
}

/* SplitMix64. */
uint64_t unit_random(uint64_t *state, uint64_t bound)
{
	uint64_t bits = *state += 0x9e3779b97f4a7c15;

	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
	bits ^= bits >> 31;
	return bound ? bits % bound : bits;
}

char *unit_temp_path(const char *name)
{
	AUTO_FREE char *absolute = realpath(folder, NULL);
	char *path;

	ck_assert_int_gt(asprintf(&path, "%s/%d-%s", absolute, getpid(), name), 0);
	return path;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	(void)status, (void)type, (void)walk;
	return remove(path);
}

int main(void)
{
	int failed;

	if (!mkdtemp(folder)) {
		perror(folder);
		return 1;
	}
	srunner_run_all(runner, CK_ENV);
	failed = srunner_ntests_failed(runner) || !srunner_ntests_run(runner);
	srunner_free(runner);
	nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
	return failed;
}
