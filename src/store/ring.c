#include "store/ring.h"

void ring_close(struct ring *ring)
{
	if (ring->state == RING_READY)
		io_uring_queue_exit(&ring->uring);
	ring->state = RING_REFUSED;
}

size_t ring_read(struct ring *ring, unsigned depth, int fd, uint64_t file_size, struct span *spans,
		 size_t count)
{
	size_t prepared = 0, submitted = 0, ended = 0, arrived = 0;
	struct io_uring *uring = &ring->uring;

	if (ring->state == RING_UNTRIED)
		ring->state = io_uring_queue_init(depth, uring, 0) ? RING_REFUSED : RING_READY;
	while (ring->state == RING_READY && ended < count) {
		struct io_uring_cqe *done;
		int rc;

		for (; prepared < count && prepared - ended < depth; prepared++) {
			struct io_uring_sqe *entry = io_uring_get_sqe(uring);
			const struct span *span = &spans[prepared];

			io_uring_prep_read(entry, fd, span->data, (unsigned)span->length,
					   span->offset);
			io_uring_sqe_set_data(entry, &spans[prepared]);
		}
		rc = io_uring_submit_and_wait(uring,
					      prepared == count ? (unsigned)(count - ended) : 1);
		if (rc > 0)
			submitted += (size_t)rc;
		if (rc <= 0 && rc != -EINTR && submitted == ended)
			ring_close(ring);
		for (; ended < submitted && !io_uring_peek_cqe(uring, &done); ended++) {
			struct span *span = io_uring_cqe_get_data(done);

			if (done->res > 0 &&
			    (uint64_t)done->res >= MIN(span->length, file_size - span->offset)) {
				span->length = 0;
				arrived++;
			}
			io_uring_cqe_seen(uring, done);
		}
	}
	return arrived;
}
