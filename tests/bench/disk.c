/*
 * The disk's ceiling, measured without any of ckptfs's code: threads that read or write
 * consecutive blocks with O_DIRECT for a while. Prints bytes per second.
 *
 *   disk read|write THREADS BLOCK_BYTES SECONDS FILE...
 *
 * The files must exist, and give the extent to cover. Writing destroys their contents.
 */
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MAX_THREADS = 256, MAX_FILES = 1024, ALIGNMENT = 4096, HUGE_PAGE = 2 << 20 };

struct job {
	bool write;
	size_t block;
	double seconds;
	int file_count, fds[MAX_FILES];
	uint64_t ends[MAX_FILES]; /* in blocks, counted through all the files */
	atomic_uint_fast64_t next, bytes;
	pthread_barrier_t ready;
};

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/*
 * Huge pages let a request go to the device in few segments. The contents are noise, for storage
 * that compresses or skips zeros.
 */
static void *noise(size_t size)
{
	size_t rounded = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
	uint32_t *words = aligned_alloc(HUGE_PAGE, rounded), state = (uint32_t)gettid();

	if (!words)
		err(1, "a buffer");
	madvise(words, rounded, MADV_HUGEPAGE);
	for (size_t i = 0; i < size / sizeof(*words); i++)
		words[i] = state = state * 1664525 + 1013904223;
	return words;
}

static bool transfer_next(struct job *job, void *buffer)
{
	uint64_t index = job->next++, first = 0;

	for (int i = 0; i < job->file_count; first = job->ends[i++]) {
		off_t offset = (off_t)((index - first) * job->block);
		ssize_t done;

		if (index >= job->ends[i])
			continue;
		done = job->write ? pwrite(job->fds[i], buffer, job->block, offset) :
				    pread(job->fds[i], buffer, job->block, offset);
		if (done < 0)
			err(1, "at offset %jd", (intmax_t)offset);
		job->bytes += (uint64_t)done;
		return true;
	}
	return false;
}

static void *work(void *arg)
{
	struct job *job = arg;
	void *buffer = noise(job->block);
	double deadline;

	pthread_barrier_wait(&job->ready);
	deadline = now() + job->seconds;
	while (transfer_next(job, buffer) && now() < deadline)
		;
	free(buffer);
	return NULL;
}

static void open_files(struct job *job, char **paths)
{
	uint64_t blocks = 0;

	for (int i = 0; i < job->file_count; i++) {
		job->fds[i] = open(paths[i], (job->write ? O_WRONLY : O_RDONLY) | O_DIRECT);
		if (job->fds[i] < 0)
			err(1, "%s", paths[i]);
		blocks += ((uint64_t)lseek(job->fds[i], 0, SEEK_END) + job->block - 1) / job->block;
		job->ends[i] = blocks;
	}
}

int main(int argc, char **argv)
{
	static struct job job;
	pthread_t threads[MAX_THREADS];
	unsigned long thread_count;
	double start;

	if (argc < 6 || argc - 5 > MAX_FILES)
		errx(2, "usage: disk read|write THREADS BLOCK_BYTES SECONDS FILE...");
	job.write = strcmp(argv[1], "write") == 0;
	thread_count = strtoul(argv[2], NULL, 10);
	job.block = strtoul(argv[3], NULL, 10);
	job.seconds = strtod(argv[4], NULL);
	job.file_count = argc - 5;
	if (!thread_count || thread_count > MAX_THREADS || !job.block || job.block % ALIGNMENT)
		errx(2, "give 1 to %d threads and a multiple of %d bytes", MAX_THREADS, ALIGNMENT);
	open_files(&job, argv + 5);

	pthread_barrier_init(&job.ready, NULL, (unsigned)thread_count + 1);
	for (unsigned long i = 0; i < thread_count; i++)
		if (pthread_create(&threads[i], NULL, work, &job))
			errx(1, "cannot start a thread");
	pthread_barrier_wait(&job.ready);
	start = now();
	for (unsigned long i = 0; i < thread_count; i++)
		pthread_join(threads[i], NULL);
	for (int i = 0; job.write && i < job.file_count; i++)
		if (fdatasync(job.fds[i]))
			err(1, "%s", argv[5 + i]);
	printf("%.0f\n", (double)job.bytes / (now() - start));
	return 0;
}
