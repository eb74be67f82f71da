/*
 * Keeps storage busy while threads compute. Requests often complete in bursts, after which every
 * thread would decode or copy at once and leave the queue empty. So a job has more threads than may
 * wait for storage, and the spare ones stand at a gate with their next request.
 */
#pragma once

#include <semaphore.h>

#include "base/workers.h"

struct gate {
	sem_t places;
	unsigned width; /* the threads that its job should have, spares included */
	atomic_uint slow_in_a_row;
	_Atomic(struct job *) job; /* if set, it is widened once storage proves slow */
};

void gate_init(struct gate *gate, unsigned places, struct job *job);

struct passage {
	struct gate *gate;
	uint64_t began;
};

struct passage gate_enter(struct gate *gate);
void gate_leave(struct passage *passage);

/* Holds a place until the end of the scope. `gate` may be NULL. */
#define THROUGH_GATE(gate) CLEANUP(gate_leave) struct passage passage_ = gate_enter(gate)
