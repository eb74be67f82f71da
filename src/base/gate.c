#include "base/gate.h"

#include <stdatomic.h>

/* Several times what a block takes from memory. */
#define SLOW_REQUEST (5 * NS_PER_MS)

void gate_init(struct gate *gate, unsigned places, struct job *job)
{
	sem_init(&gate->places, 0, places);
	gate->width = places + places / 2;
	gate->job = job;
	gate->slow_in_a_row = 0;
}

struct passage gate_enter(struct gate *gate)
{
	if (gate)
		(void)TEMP_FAILURE_RETRY(sem_wait(&gate->places));
	return (struct passage){ gate, now_ns() };
}

void gate_leave(struct passage *passage)
{
	struct gate *gate = passage->gate;

	if (!gate)
		return;
	sem_post(&gate->places);
	/* One slow request may be a thread's first, or have lost its core. */
	if (now_ns() - passage->began <= SLOW_REQUEST) {
		gate->slow_in_a_row = 0;
	} else if (++gate->slow_in_a_row > gate->width) {
		struct job *job = atomic_exchange(&gate->job, NULL);

		if (job)
			job_widen(job, gate->width);
	}
}
