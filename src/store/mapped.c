#include "store/mapped.h"

#include <sys/mman.h>

#include "base/memory.h"
#include "store/folder.h"

static bool allowed;
/* The handler finds this without allocating, since only a program's own copy of this file maps. */
static _Thread_local struct mapped *volatile mine;

/* Zeros take the file's place, so that the reader runs to its end, where mapped_release() fails. */
static void on_bus_error(int number, siginfo_t *info, void *context)
{
	(void)context;
	for (struct mapped *mapped = mine; mapped && info->si_code > 0; mapped = mapped->next) {
		if ((uintptr_t)info->si_addr - (uintptr_t)mapped->data < mapped->size &&
		    mmap(mapped->data, mapped->size, PROT_READ,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
			mapped->lost = true;
			return;
		}
	}
	signal(number, SIG_DFL);
	raise(number);
}

void mapped_allow(void)
{
	const struct sigaction action = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO };

	allowed = !sigaction(SIGBUS, &action, NULL);
}

static bool map_file(struct mapped *mapped)
{
	const struct io *io = mapped->io;
	void *data = mmap(NULL, io->file->id.size, PROT_READ, MAP_SHARED, io->fd, 0);
	sigset_t bus;

	if (data == MAP_FAILED)
		return false;
	mapped->data = data;
	mapped->size = io->file->id.size;
	mapped->next = mine;
	mine = mapped;
	/* Workers block every signal, and a fault that is blocked ends the process. */
	sigemptyset(&bus);
	sigaddset(&bus, SIGBUS);
	pthread_sigmask(SIG_UNBLOCK, &bus, NULL);
	return true;
}

int mapped_find(struct mapped *mapped, const struct file *file, uint64_t offset, uint64_t length,
		const void **out, struct ckptfs_error *err)
{
	uint64_t begin = round_down(offset, IO_ALIGN);
	struct io *io = mapped->io;

	*out = NULL;
	if (!allowed || file->backend != &backend_local || offset + length > file->id.size ||
	    (mapped->end && file != io->file))
		return 0;
	if (file != io->file)
		mapped_close(mapped);
	TRY(io_open(io, file, err));
	if (!io_is_cached(io, begin, round_up(offset + length, IO_ALIGN) - begin) ||
	    !(mapped->data || map_file(mapped)))
		return 0;
	mapped->begin = mapped->end ? MIN(mapped->begin, offset) : offset;
	mapped->end = MAX(mapped->end, offset + length);
	*out = mapped->data + offset;
	return 0;
}

/* The pages would count as the process's memory. Unlike munmap, this stalls no other thread. */
int mapped_release(struct mapped *mapped, struct ckptfs_error *err)
{
	uint64_t begin = round_down(mapped->begin, HUGE_PAGE);

	if (!mapped->end)
		return 0;
	madvise(mapped->data + begin, MIN(round_up(mapped->end, HUGE_PAGE), mapped->size) - begin,
		MADV_DONTNEED);
	mapped->end = 0;
	TRY(io_check(mapped->io, err));
	return mapped->lost ? file_failed(mapped->io->file, EIO, err) : 0;
}

void mapped_close(struct mapped *mapped)
{
	struct mapped *volatile *link = &mine;

	if (!mapped->data)
		return;
	while (*link != mapped)
		link = &(*link)->next;
	*link = mapped->next;
	munmap(TAKE(mapped->data), mapped->size);
}
