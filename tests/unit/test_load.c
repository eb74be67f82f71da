/* The life of a load, through the public library. */
#include <fcntl.h>
#include <sys/wait.h>

#include "unit.h"

#ifdef __SANITIZE_THREAD__
#define UNDER_THREAD_SANITIZER true
#else
#define UNDER_THREAD_SANITIZER false
#endif

static struct ckptfs_error err;

static struct ckptfs *open_tiny(const char *path)
{
	static const char file[] = "\x35\0\0\0\0\0\0\0"
				   "{\"t\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[0,4]}}"
				   "data";
	AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	struct ckptfs *ckpt;

	ck_assert_int_eq(write(fd, file, sizeof(file) - 1), sizeof(file) - 1);
	assert_ok(ckptfs_open(path, NULL, &ckpt, &err));
	return ckpt;
}

/* Its thread stays in the parent, so waiting for it would hang, or vouch for missing bytes. */
START_TEST(a_forked_child_finds_a_running_load_not_started)
{
	AUTO_FREE char *path = unit_temp_path("tiny.safetensors");
	struct ckptfs *ckpt = open_tiny(path);
	struct ckptfs_load *load;
	char got[5] = "";
	int status;
	pid_t child;

	assert_ok(ckptfs_load_new(ckpt, &load, &err));
	assert_ok(ckptfs_load_add(load, &(struct ckptfs_request){ .data = got, .capacity = 4 }, 1,
				  &err));
	assert_ok(ckptfs_load_start(load, &err));
	child = fork();
	if (!child) {
		bool refused = ckptfs_load_wait(load, NULL, NULL, NULL) == -EINVAL;

		ckptfs_load_free(load);
		ckptfs_close(ckpt);
		_exit(!refused);
	}
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, 0);
	assert_ok(ckptfs_load_wait(load, NULL, NULL, &err));
	ck_assert_str_eq(got, "data");
	ckptfs_load_free(load);
	ckptfs_close(ckpt);
}
END_TEST

UNIT_SUITE(load)
{
	/* To ThreadSanitizer the child races with the thread that stayed in the parent. */
	if (!UNDER_THREAD_SANITIZER)
		tcase_add_test(tests, a_forked_child_finds_a_running_load_not_started);
}
